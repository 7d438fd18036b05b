"""Agreement with an independent implementation of the paper, where one lies beside the checkout."""

import runpy
from pathlib import Path

import pytest
import torch

from sparseloco import OuterStep
from tests.support.tensors import copied, dense, moved, noise

REFERENCE = Path(__file__).parents[3] / "shared" / "reference.py"


@pytest.mark.skipif(not REFERENCE.exists(), reason="the reference implementation is not beside the checkout")
@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("average", ["senders", "all"])
@pytest.mark.parametrize(("shape", "top_k"), [((64, 64), 128), ((256, 512), 128), ((192, 320), 32)])
def test_sigma_follows_the_reference_over_rounds_and_peers(backend, average, shape, top_k):
    reference = runpy.run_path(str(REFERENCE))
    shapes = {"w": shape}
    ours = noise(shapes, 0, 0.02)
    theirs = copied(ours)
    peers = [OuterStep(ours, top_k, 0.95, 0.8, "sigma", average, backend=backend) for _ in range(4)]
    errors = [torch.zeros(shape) for _ in peers]
    for number in range(6):
        payloads, updates = [], []
        for index, (peer, error) in enumerate(zip(peers, errors, strict=True)):
            update = noise(shapes, 10 * number + index + 1, 0.01)
            payloads.append(peer.compress(moved(ours, update)))
            updates.append(reference["compress"](error, theirs["w"], moved(theirs, update)["w"], top_k, 0.95))
            sent = reference["to_tiles"](dense(payloads[-1], shapes)["w"])
            assert torch.equal(sent.nonzero()[:, 1].view(-1, top_k), updates[-1][0].sort().values)
            torch.testing.assert_close(peer.error["w"], error, rtol=0, atol=1e-6)
        peers[0].apply(payloads)
        reference["apply"](theirs["w"], updates, 0.8, average)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
