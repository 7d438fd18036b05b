"""The CPU back end: hands blocks to the compiled loops, which run side by side without the GIL."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparseloco.algorithm.kernels import Bytes, Positions, Values, loops
from sparseloco.algorithm.layout import Tiling


class NumbaKernels:
    name = "numba"

    def threads(self) -> int:
        return torch.get_num_threads()

    def within(self, shared: Tensor, trained: Tensor, limit: float) -> bool:
        return bool(loops.within(shared.numpy(), trained.numpy(), limit))

    def select(
        self, tiling: Tiling, error: Tensor, shared: Tensor, trained: Tensor, top_k: int, decay: float
    ) -> tuple[Positions, Values]:
        quotas = tiling.quotas(top_k)
        room = int(quotas.sum()) + 1  # the loop writes one entry ahead
        positions, values = np.empty(room, np.int32), np.empty(room, np.float32)
        count = loops.select(
            error.numpy(), shared.numpy(), trained.numpy(), decay, tiling.tiles, tiling.cols, quotas, positions, values
        )
        return positions[:count], values[:count]

    def subtract(self, tiling: Tiling, error: Tensor, positions: Positions, values: Values) -> None:
        loops.subtract(error.numpy(), tiling.tiles, tiling.cols, tiling.starts, positions, values)

    def encode(self, positions: Positions, rice: int) -> tuple[Bytes, Bytes]:
        count = len(positions)
        remainders = np.zeros(count * rice // 64 + 2, np.uint64)
        unary = np.zeros((count + (int(positions[-1]) >> rice)) // 64 + 1, np.uint64)
        unary_bits = loops.encode(positions, rice, remainders, unary)
        return remainders.view(np.uint8)[: (count * rice + 7) // 8], unary.view(np.uint8)[: (unary_bits + 7) // 8]

    def decode(self, remainders: Bytes, unary: Bytes, count: int, rice: int) -> tuple[Positions, int]:
        positions = np.empty(count, np.int32)
        return positions, int(loops.decode(_words(remainders), _words(unary), rice, positions))

    def step(
        self,
        tiling: Tiling,
        shared: Tensor,
        entries: Sequence[tuple[Positions, Bytes]],
        terms: NDArray[np.int64],
        scale: float,
    ) -> None:
        positions, codes = zip(*entries, strict=True)
        loops.step(
            shared.numpy(),
            tiling.tiles,
            tiling.cols,
            tiling.starts,
            np.concatenate(positions),
            np.cumsum([0, *map(len, positions)]),
            np.concatenate(codes),
            np.cumsum([0, *map(len, codes)]),
            terms,
            scale,
        )

    def row_sums(self, shared: Tensor, keys: NDArray[np.uint32]) -> NDArray[np.uint64]:
        sums = np.empty(-(-len(shared) // len(keys)), np.uint64)
        loops.row_sums(shared.numpy().view(np.uint32), keys, sums)
        return sums


def _words(stream: Bytes) -> NDArray[np.uint64]:
    """An aligned copy with a spare word, so that the decoder may read one word ahead."""
    words = np.zeros(len(stream) // 8 + 2, np.uint64)
    words.view(np.uint8)[: len(stream)] = stream
    return words
