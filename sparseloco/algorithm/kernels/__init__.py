"""The per-block work, behind one interface. Every back end gives the same bits as the torch one."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparseloco.algorithm.layout import Tiling
from sparseloco.errors import InputError

Bytes = NDArray[np.uint8]
Positions = NDArray[np.int32]  # rising; see Tiling
Values = NDArray[np.float32]


class Kernels(Protocol):
    """Tensors are flat float32 views of one block, on any device; arrays are on the host."""

    name: str

    def threads(self) -> int:
        """How many blocks to work on at once."""

    def within(self, shared: Tensor, trained: Tensor, limit: float) -> bool:
        """Whether every difference is a number no larger than `limit`."""

    def select(
        self, tiling: Tiling, error: Tensor, shared: Tensor, trained: Tensor, top_k: int, decay: float
    ) -> tuple[Positions, Values]:
        """Decay `error`, add `shared - trained`, and return each tile's largest nonzero entries."""

    def subtract(self, tiling: Tiling, error: Tensor, positions: Positions, values: Values) -> None:
        """Take what was sent out of `error`."""

    def encode(self, positions: Positions, rice: int) -> tuple[Bytes, Bytes]:
        """The remainder stream and the unary stream of the gaps between `positions`."""

    def decode(self, remainders: Bytes, unary: Bytes, count: int, rice: int) -> tuple[Positions, int]:
        """The positions, and the last one free of overflow. `unary` must hold exactly `count` set bits."""

    def step(
        self,
        tiling: Tiling,
        shared: Tensor,
        entries: Sequence[tuple[Positions, Bytes]],
        terms: NDArray[np.int64],
        scale: float,
    ) -> None:
        """Move `shared` by the senders' entries, each a position and a packed 2-bit code.

        `terms[sender, code]` has a numerator in its upper half and a divisor in its lower, so that
        one integer addition sums both. A weight moves by `numerator / max(divisor, 1) * scale`.
        """

    def row_sums(self, shared: Tensor, keys: NDArray[np.uint32]) -> NDArray[np.uint64]:
        """For each run of `len(keys)` elements, the sum of bits times key, modulo 2**64."""


def choose_kernels(devices: Iterable[torch.device], backend: str = "auto") -> Kernels:
    on_cpu = all(device.type == "cpu" for device in devices)
    if backend not in ("auto", "numba", "torch"):
        raise InputError(f"backend must be 'auto', 'numba' or 'torch', not {backend!r}")
    if backend == "numba" and not on_cpu:
        raise InputError("the numba back end needs every tensor on the CPU")
    if backend == "torch" or not on_cpu:
        from sparseloco.algorithm.kernels.plain import TorchKernels

        return TorchKernels()
    from sparseloco.algorithm.kernels.fused import NumbaKernels

    return NumbaKernels()
