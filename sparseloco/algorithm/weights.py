"""The shared weights seen block by block, and their fingerprint."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from torch import Tensor

from sparseloco.algorithm.kernels import Kernels
from sparseloco.algorithm.layout import Block, Layout

T = TypeVar("T")

_FINGERPRINT_KEYS = np.frombuffer(hashlib.shake_128(b"sparseloco fingerprint").digest(4 * 4096), np.uint32) | np.uint32(
    1
)
_PARALLEL_ELEMENTS = 1 << 20  # below this, threads cost more than they save


class Weights:
    """Contiguous float32 tensors, their layout, and the kernels that work on them."""

    def __init__(self, tensors: Mapping[str, Tensor], layout: Layout, kernels: Kernels) -> None:
        self.tensors = tensors
        self.layout = layout
        self.kernels = kernels

    def view(self, block: Block) -> Tensor:
        return self.tensors[block.name].view(-1)[block.span]

    def map(self, work: Callable[[Block], T], blocks: Sequence[Block]) -> list[T]:
        """`work` on each block, on as many threads as the kernels use."""
        threads = min(self.kernels.threads(), len(blocks))
        if threads < 2 or sum(block.size for block in blocks) < _PARALLEL_ELEMENTS:
            return [work(block) for block in blocks]
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, blocks))

    def fingerprint(self) -> str:
        return add_fingerprints(self.map(lambda block: self.share(block, self.view(block)), self.layout.blocks))

    def share(self, block: Block, values: Tensor) -> int:
        """What `block` adds to the fingerprint when it holds `values`."""
        sums = self.kernels.row_sums(values, _FINGERPRINT_KEYS)
        return int.from_bytes(hashlib.sha256(block.label.encode() + b"\0" + sums.tobytes()).digest()[:8], "little")


def add_fingerprints(shares: Iterable[int]) -> str:
    return f"{sum(shares) % 2**64:016x}"
