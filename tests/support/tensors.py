"""Seeded tensors, and ways to look inside a payload."""

import pytest
import torch

from sparseloco import OuterStep
from sparseloco.algorithm.kernels import choose_kernels

ODD_SHAPES = {
    "square": (128, 128),
    "ragged": (131, 70),
    "thin": (3, 200),
    "column": (300, 1),
    "conv": (8, 3, 5, 5),
    "vector": (9000,),
    "short": (5,),
    "scalar": (),
    "empty": (0, 4),
}

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")),
]

HOST_BACKENDS = ["numba", "torch"]


def host_kernels(backend):
    kernels = choose_kernels([], backend)
    assert kernels.name == backend, "it fell back"
    return kernels


def noise(shapes, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) * scale for name, shape in shapes.items()}


def zeros(shapes):
    return {name: torch.zeros(shape) for name, shape in shapes.items()}


def copied(tensors, device="cpu"):
    return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}


def moved(shared, update):
    """Trained weights whose pseudo-gradient is `update`."""
    return {name: shared[name] - update[name].to(shared[name].device) for name in shared}


def same_bits(left, right):
    return left.keys() == right.keys() and all(
        torch.equal(left[name].cpu().view(torch.int32), right[name].cpu().view(torch.int32)) for name in left
    )


def payload_of(update, **settings):
    shared = zeros({name: tensor.shape for name, tensor in update.items()})
    return OuterStep(shared, **settings).compress(moved(shared, update))


def dense(payload, shapes):
    """The update that a payload carries."""
    shared = zeros(shapes)
    OuterStep(shared, average="all").apply([payload])
    return {name: -tensor for name, tensor in shared.items()}
