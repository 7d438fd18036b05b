"""Moving a node's progress from the weights on which it was made to the next shared ones."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sparseloco.protocol.settings import OVERLAP_MIXING
from sparseloco.training.devices import CPU
from sparseloco.training.footprint import WINDOW_ELEMENTS


class Base:
    """The weights from which progress is counted. They lie on the host, so that overlap takes no room on a GPU.

    A round calls `move_to`, then `carry` whenever the shared weights have moved, and last `counted`.
    """

    def __init__(self, lean: float = OVERLAP_MIXING) -> None:
        self._lean = lean
        self.tensors: dict[str, Tensor] = {}
        self._shared: Mapping[str, Tensor] | None = None

    def move_to(self, weights: Mapping[str, Tensor]) -> None:
        for name, tensor in weights.items():
            if name not in self.tensors:
                self.tensors[name] = torch.empty(tensor.shape, device=CPU)
            self.tensors[name].copy_(tensor)

    def carry(self, weights: Mapping[str, Tensor], shared: Mapping[str, Tensor]) -> None:
        """The base goes to `shared`, but for the lean, and `weights` keep their distance from it."""
        self._shared = shared
        for own, base, new in self._windows(weights, shared):
            shift = (new.to(CPU) - base).mul_(1 - self._lean)
            base.add_(shift)
            own.add_(shift.to(own.device))

    def counted(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The shared weights plus all progress, and without the lean. They take the base's place in memory."""
        shared, self._shared = self._shared, None
        if shared is None:
            return weights
        for own, base, new in self._windows(weights, shared):
            torch.sub(own.to(CPU), base, out=base).add_(new.to(CPU))
        return self.tensors

    def _windows(self, weights: Mapping[str, Tensor], shared: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, ...]]:
        for name, tensor in weights.items():
            wholes = torch.atleast_1d([tensor, self.tensors[name], shared[name]])
            rows = max(1, WINDOW_ELEMENTS // max(1, tensor.shape[1:].numel()))
            yield from zip(*(whole.split(rows) for whole in wholes), strict=True)
