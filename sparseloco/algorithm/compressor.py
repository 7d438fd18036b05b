"""The sender's half of the outer step: error feedback, top-k, quantizing and coding."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sparseloco.algorithm.block_format import write_block
from sparseloco.algorithm.layout import Block
from sparseloco.algorithm.limits import LARGEST
from sparseloco.algorithm.quantizer import QUANTIZERS
from sparseloco.algorithm.segment_format import write_segment
from sparseloco.algorithm.weights import Weights
from sparseloco.errors import UpdateError


class Compressor:
    """Owns the error buffer: what earlier rounds learned and have not yet sent."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.error = {name: torch.zeros_like(tensor) for name, tensor in weights.tensors.items()}

    def compress(self, trained: Mapping[str, Tensor], top_k: int, decay: float, quantizer: str) -> Iterator[bytes]:
        """The payload's segments. Each advances its part of the error buffer, so consume them all.

        An unusable update raises UpdateError before the first segment, with the buffer untouched.
        """
        weights, kernels, layout = self._weights, self._weights.kernels, self._weights.layout
        quantize = QUANTIZERS[quantizer]
        flat = self._flatten(trained)

        def pair(block: Block) -> tuple[Tensor, Tensor]:
            shared = weights.view(block)
            return shared, flat[block.name][block.span].to(shared.device, torch.float32)

        def check(block: Block) -> None:
            if not kernels.within(*pair(block), LARGEST):
                raise UpdateError(f"the update of tensor {block.name!r} is non-finite or larger than 2**30")

        def encode(block: Block) -> bytes:
            error = self.error[block.name].view(-1)[block.span]
            positions, values = kernels.select(block.tiling, error, *pair(block), top_k, decay)
            if not len(positions):
                return b""
            levels, codes = quantize(values)
            kernels.subtract(block.tiling, error, positions, levels.take(codes))
            return write_block(block, levels, positions, codes, kernels)

        weights.map(check, layout.blocks)
        for index, blocks in enumerate(layout.segments):
            yield write_segment(layout, index, top_k, weights.map(encode, blocks))

    def _flatten(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        shapes = self._weights.layout.shapes
        for name, shape in shapes.items():
            if name not in trained:
                raise UpdateError(f"the trained weights lack tensor {name!r}")
            if tuple(trained[name].shape) != shape:
                raise UpdateError(f"trained tensor {name!r} has shape {tuple(trained[name].shape)}, not {shape}")
        return {name: trained[name].detach().contiguous().view(-1) for name in shapes}
