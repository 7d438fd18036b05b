"""Many payloads made into one: their average is compressed again, with an error buffer of its own.

Both halves are exactly rounded, so the result is the same on every device and anyone can check it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseloco.algorithm.aggregation import Average, Sender, step_memory
from sparseloco.algorithm.block_format import max_entries
from sparseloco.algorithm.compressor import ENTRY_BYTES
from sparseloco.algorithm.kernels.interface import Update
from sparseloco.algorithm.layout import Block
from sparseloco.algorithm.quantizer import lloyd
from sparseloco.algorithm.segment_format import write_segment
from sparseloco.algorithm.weights import Weights, share

_SCRATCH_BYTES = 12  # for each weight of a block in work: zeros, the average and a copy of the error


class MergedSegment(NamedTuple):
    data: bytes
    shares: list[int]  # of the fingerprint that the error buffer has afterwards


@dataclass(frozen=True)
class Merge:
    """One round's merge of validated payloads. The outer rate is left to whoever applies the result."""

    senders: Sequence[Sender]
    over: str
    top_k: int
    decay: float

    def take(self, error: Weights, index: int) -> MergedSegment:
        """Advances this segment's part of the error buffer, so call it once."""
        return self._segment(error, index, keep=True)

    def preview(self, error: Weights, index: int) -> MergedSegment:
        """What `take` would return. The error buffer stays as it is."""
        return self._segment(error, index, keep=False)

    @cached_property
    def _average(self) -> Average:
        return Average(self.senders, 1.0, self.over, "before merge")

    def _segment(self, error: Weights, index: int, *, keep: bool) -> MergedSegment:
        kernels, segments = error.kernels, [sender.segment(index) for sender in self.senders]

        def update(block: Block) -> Update:
            own = error.view(block)
            return Update(block, own if keep else _scratch(own).copy_(own), _scratch(own), _scratch(own))

        def work(batch: Sequence[Block]) -> list[tuple[bytes, int]]:
            # The average is taken as a step from zero weights, which the compressor then takes for training.
            updates = [update(block) for block in batch]
            steps = [self._average.step_of(segments, one.block, one.trained) for one in updates]
            kernels.step(steps, keep=True, hashed=False)
            coded = kernels.compress(updates, self.top_k, self.decay, lloyd)
            shares = map(share, batch, kernels.row_sums([one.error for one in updates]))
            return list(zip(coded, shares, strict=True))

        def memory(block: Block) -> int:
            entries = ENTRY_BYTES * max_entries(block.tiling, self.top_k)
            return _SCRATCH_BYTES * block.size + max(entries, step_memory(segments, block))

        done = error.map(work, error.layout.segments[index], memory)
        data = write_segment(error.layout, index, self.top_k, [coded for coded, _ in done])
        return MergedSegment(data, [part for _, part in done])


def _scratch(like: Tensor) -> Tensor:
    """Zeros. torch aligns its own, and glibc cannot fit such a block into the hole that the last one left."""
    return torch.from_numpy(np.zeros(len(like), np.float32)) if like.is_cpu else torch.zeros_like(like)
