import pytest
import torch

from sparseloco import OuterStep, PayloadError
from sparseloco.errors import InputError

SHAPES = {"ragged": (257, 300), "narrow": (34, 5), "vector": (700,)}


@pytest.mark.parametrize("side", [8, 16, 32, 128, 256])
@pytest.mark.parametrize("part", [32, 1])
def test_back_ends_agree_on_every_tile_size(side, part):
    torch.manual_seed(side)
    trained = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    top_k, outcomes = side * side // part, []
    for backend in ("numba", "torch"):
        shared = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
        step = OuterStep(shared, top_k, average="senders", backend=backend, tile_side=side)
        step.apply([payload := step.compress(trained)])
        moved, sizes = shared["ragged"][:side, :side] != 0, trained["ragged"][:side, :side].abs()
        assert torch.equal(moved, sizes >= sizes.flatten().topk(top_k).values[-1])
        plain, step.average = step.fingerprint(), "orthogonal"
        step.apply([payload])
        outcomes.append((payload, plain, step.fingerprint()))
    assert outcomes[0] == outcomes[1]


def test_peers_must_agree_on_a_sound_tile_size():
    shared = {"weight": torch.zeros(64, 64)}
    with pytest.raises(PayloadError):
        OuterStep(shared).apply([OuterStep(shared, tile_side=32).compress({"weight": torch.ones(64, 64)})])
    with pytest.raises(InputError, match="tile_side"):
        OuterStep(shared, tile_side=48)
