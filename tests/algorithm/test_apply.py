import json
import subprocess
import sys

import pytest
import torch

from sparseloco import OuterStep
from sparseloco.algorithm.aggregation import AVERAGES, Average, Sender, gain
from sparseloco.algorithm.clipping import clip_limits
from sparseloco.algorithm.kernels import choose_kernels
from sparseloco.algorithm.layout import Layout
from sparseloco.algorithm.segment_format import split_payload
from sparseloco.algorithm.weights import Weights
from sparseloco.errors import InputError, UpdateError
from tests.support.tensors import ODD_SHAPES, copied, dense, noise, payload_of, same_bits, zeros

ONE = {"w": (64, 64)}


def applied(payloads, shapes=ODD_SHAPES, **settings):
    shared = zeros(shapes)
    OuterStep(shared, **settings).apply(payloads)
    return shared


@pytest.mark.parametrize("average", ["senders", "all"])
def test_the_step_is_the_weighted_clipped_mean(average):
    layout = Layout(ODD_SHAPES)
    payloads = [payload_of(noise(ODD_SHAPES, seed), top_k=k) for seed, k in enumerate([900, 300, 2000])]
    counts, factors = [3, 1, 7], [1.0, 0.5, 0.25]
    senders = [
        Sender(split_payload(layout, memoryview(payload)).__getitem__, count, dict.fromkeys(ODD_SHAPES, factor))
        for payload, count, factor in zip(payloads, counts, factors, strict=True)
    ]
    weights = Weights(zeros(ODD_SHAPES), layout, choose_kernels([]))
    step = Average(senders, 0.6, average)

    before, previewed = weights.fingerprint(), step.preview(weights)
    assert weights.fingerprint() == before
    step.apply(weights)
    assert weights.fingerprint() == previewed != before

    updates = [dense(payload, ODD_SHAPES) for payload in payloads]
    for name in ODD_SHAPES:
        total = sum(w * c * u[name].double() for w, c, u in zip(counts, factors, updates, strict=True))
        divisor = sum(w * ((u[name] != 0) | (average == "all")) for w, u in zip(counts, updates, strict=True))
        torch.testing.assert_close(weights.tensors[name], (-0.6 * total / divisor.clamp(min=1)).float())


def test_the_order_of_payloads_does_not_matter():
    payloads = [payload_of(noise(ODD_SHAPES, seed, 10.0**-seed), top_k=2000) for seed in range(5)]
    assert same_bits(applied(payloads, clip=True), applied(payloads[::-1], clip=True))


@pytest.mark.parametrize(("average", "step"), [("senders", 0.5), ("orthogonal", 0.5 * gain(1, 1 / 32))])
def test_weights_that_nobody_sent_keep_their_bits(average, step):
    shared = {"w": torch.tensor([-0.0, 1e-42, 1.0, 2.0])}
    OuterStep(shared, average=average).apply([payload_of({"w": torch.tensor([0.0, 0.0, 0.0, 0.5])})])
    assert same_bits({"w": shared["w"][:3]}, {"w": torch.tensor([-0.0, 1e-42, 1.0])})
    assert float(shared["w"][3]) == pytest.approx(2 - step, abs=0 if average == "senders" else 1e-6)


def test_no_payloads_change_nothing():
    assert same_bits(applied([]), zeros(ODD_SHAPES))


def test_clipping_scales_an_outlier_down_to_the_median():
    updates = [zeros({"w": (192, 64)}) for _ in range(3)]
    for peer, scale in enumerate([1, 2, 1000]):
        updates[peer]["w"][64 * peer : 64 * peer + 64] = noise(ONE, 0, scale)["w"]
    payloads = [payload_of(update) for update in updates]

    def norms(clip):
        stepped = applied(payloads, {"w": (192, 64)}, average="senders", clip=clip)
        return [float(part.norm()) for part in stepped["w"].split(64)]

    small, median, large = norms(clip=False)
    assert large > 400 * median
    assert norms(clip=True) == pytest.approx([small, median, median], rel=1e-5)


def test_a_lone_sender_is_bounded_by_recent_rounds():
    shared = zeros(ONE)
    step = OuterStep(shared, clip=True)
    step.apply([payload_of(noise(ONE, 0))])
    first = shared["w"].clone()
    step.apply([payload_of(noise(ONE, 1, 1000))])
    assert float((shared["w"] - first).norm()) == pytest.approx(4 * float(first.norm()), rel=1e-4)


def test_a_peer_that_joins_late_clips_like_the_others_once_it_has_their_limits():
    early = OuterStep(shared := zeros(ONE), clip=True)
    early.apply([payload_of(noise(ONE, 0))])
    late, unaware = OuterStep(copied(shared), clip=True), OuterStep(copied(shared), clip=True)
    late.recent_limits = json.loads(json.dumps(early.recent_limits))
    for step in (early, late, unaware):
        step.apply([payload_of(noise(ONE, 1, 1000))])
    assert early.fingerprint() == late.fingerprint() != unaware.fingerprint()


def test_one_of_two_senders_cannot_clip_the_other_to_nothing():
    assert clip_limits([{"w": 1e-20}, {"w": 8.0}], [{"w": 8.0}]) == {"w": 2.0}


def test_senders_of_nothing_do_not_pull_the_median_to_zero():
    assert clip_limits([{"w": 0.0}, {"w": 0.0}, {"w": 5.0}], []) == {"w": 5.0}


def test_tied_weights_move_once_and_strided_ones_move_at_all():
    tied, strided = torch.zeros(64, 64), torch.zeros(70, 64).t()
    step = OuterStep({"in": tied, "out": tied, "strided": strided}, top_k=4096, average="senders")
    step.apply([step.compress({"in": tied + 1, "out": tied + 1, "strided": strided + 2})])
    assert torch.equal(tied, torch.ones(64, 64))
    assert torch.equal(strided, torch.full((64, 70), 2.0))


def test_a_fingerprint_sees_one_bit_and_any_swap():
    shared = noise({"a": (128, 128), "b": (128, 128)}, 0)
    flipped, neighbours, rows = copied(shared), copied(shared), copied(shared)
    flipped["a"].view(torch.int32)[5, 5] ^= 1
    neighbours["a"][0, :2] = shared["a"][0, :2].flip(0)
    rows["a"] = shared["a"].roll(32, 0)
    variants = [shared, flipped, neighbours, rows, {"a": shared["b"], "b": shared["a"]}]
    assert len({OuterStep(variant).fingerprint() for variant in variants}) == len(variants)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("top_k", 0),
        ("top_k", 4097),
        ("top_k", 1.5),
        ("error_decay", 1.1),
        ("lr", float("nan")),
        ("quantizer", "int8"),
        ("average", "mean"),
        ("backend", "cuda"),
    ],
)
def test_a_bad_setting_is_named(setting, value):
    with pytest.raises(InputError, match=setting):
        OuterStep(zeros(ONE), **{setting: value})


def test_shared_weights_must_be_float32():
    with pytest.raises(InputError, match=r"'w' is torch\.bfloat16"):
        OuterStep({"w": torch.zeros(4, dtype=torch.bfloat16)})


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (torch.nn.Linear(2, 2), "must be a mapping .* not Linear"),
        (torch.nn.Linear(2, 2).named_parameters(), "must be a mapping .* not generator"),
        ({"w": torch.zeros(64, 64).numpy()}, "'w' is ndarray"),
        ({"w": torch.zeros(64, 64).to_sparse()}, "'w' is sparse"),
        ({"w": torch.zeros(64, 64, device="meta")}, "'w' .* has no values"),
    ],
)
def test_what_is_not_named_dense_tensors_is_refused(given, said):
    with pytest.raises(InputError, match=said):
        OuterStep(given)
    with pytest.raises(UpdateError, match=said):
        OuterStep(zeros(ONE)).compress(given)


def test_views_of_one_buffer_may_touch_but_not_overlap():
    flat = torch.zeros(8)
    assert list(OuterStep({"a": flat[:4], "b": flat[4:], "none": flat[2:2]}).error) == ["a", "b", "none"]
    for other in (flat.view(2, 4), flat[7:], flat[2:3]):
        with pytest.raises(InputError, match="'a' and 'b' overlap"):
            OuterStep({"a": flat, "b": other})


@pytest.mark.parametrize("setting", ["top_k", "error_decay", "lr"])
@pytest.mark.parametrize("value", ["1", None])
def test_a_setting_that_is_no_number_is_named(setting, value):
    with pytest.raises(InputError, match=setting):
        OuterStep(zeros(ONE), **{setting: "1"})
    setattr(step := OuterStep(zeros(ONE)), setting, value)
    with pytest.raises(InputError, match=setting):
        step.apply([])


def test_naming_one_of_the_papers_averages_brings_its_error_decay_too():
    assert [OuterStep(zeros(ONE), average=one).error_decay for one in AVERAGES] == [0.85, 0.95, 0.95]


def test_the_optimizer_loads_no_network_or_model_code():
    script = (
        "import sys, torch; from sparseloco import OuterStep; w = {'w': torch.zeros(9)}; OuterStep(w).compress(w);"
        "print(sorted({'aiohttp', 'boto3', 'pydantic', 'transformers', 'msgpack'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
