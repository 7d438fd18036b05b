"""The plain back end: whole-array torch operations on any device, and numpy for the bit streams."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from sparseloco.algorithm.kernels import Bytes, Positions, Values
from sparseloco.algorithm.layout import Tiling
from sparseloco.algorithm.limits import SMALLEST


class TorchKernels:
    name = "torch"

    def threads(self) -> int:
        return 1  # torch spreads each operation over its own threads

    def within(self, shared: Tensor, trained: Tensor, limit: float) -> bool:
        return bool(((shared - trained).abs() <= limit).all())

    def select(
        self, tiling: Tiling, error: Tensor, shared: Tensor, trained: Tensor, top_k: int, decay: float
    ) -> tuple[Positions, Values]:
        error.mul_(decay).add_(shared - trained)
        error.masked_fill_(error.abs() < SMALLEST, 0)
        tiles = _padded_tiles(tiling, error)
        magnitudes = tiles.abs()
        quotas = torch.from_numpy(tiling.quotas(top_k)).to(error.device)[:, None]
        least = magnitudes.topk(int(quotas.max())).values.gather(1, quotas - 1)
        above, tied = magnitudes > least, (magnitudes == least) & (least > 0)
        chosen = above | (tied & (tied.cumsum(1) <= quotas - above.sum(1, keepdim=True)))
        tile, place = chosen.nonzero().cpu().numpy().T
        row, col = np.divmod(place, min(tiling.cols, tiling.tile_cols))
        positions = tiling.starts[tile] + row * tiling.tiles[tile, 2] + col
        return positions.astype(np.int32), tiles[chosen].cpu().numpy()

    def subtract(self, tiling: Tiling, error: Tensor, positions: Positions, values: Values) -> None:
        error[_offsets(tiling, positions).to(error.device)] -= torch.from_numpy(values).to(error.device)

    def encode(self, positions: Positions, rice: int) -> tuple[Bytes, Bytes]:
        gaps = np.diff(positions, prepend=-1) - 1
        remainders = ((gaps[:, None] >> np.arange(rice)) & 1).astype(np.uint8)
        ends = np.cumsum((gaps >> rice) + 1)
        unary = np.zeros(ends[-1], np.uint8)
        unary[ends - 1] = 1
        return np.packbits(remainders, bitorder="little"), np.packbits(unary, bitorder="little")

    def decode(self, remainders: Bytes, unary: Bytes, count: int, rice: int) -> tuple[Positions, int]:
        bits = np.unpackbits(remainders, bitorder="little")[: count * rice].reshape(count, rice)
        order = np.arange(count)
        quotients = np.flatnonzero(np.unpackbits(unary, bitorder="little")) - order  # already summed
        positions = (quotients << rice) + np.cumsum(bits @ (1 << np.arange(rice))) + order
        return positions.astype(np.int32), int(positions[-1])

    def step(
        self,
        tiling: Tiling,
        shared: Tensor,
        entries: Sequence[tuple[Positions, Bytes]],
        terms: NDArray[np.int64],
        scale: float,
    ) -> None:
        sums = torch.zeros(len(shared), dtype=torch.int64, device=shared.device)
        for (positions, packed), table in zip(entries, terms, strict=True):
            codes = ((packed[:, None] >> np.arange(0, 8, 2)) & 3).reshape(-1)[: len(positions)]
            sums[_offsets(tiling, positions).to(shared.device)] += torch.from_numpy(table[codes]).to(shared.device)
        change = (sums >> 32).int().float() / (sums & 0xFFFFFFFF).int().clamp(min=1).float() * scale
        moved = (shared - change).view(torch.int32)
        bits = shared.view(torch.int32)  # as integers, untouched weights keep their bits on any device
        bits.copy_(torch.where(change.abs() < SMALLEST, bits, moved))

    def row_sums(self, shared: Tensor, keys: NDArray[np.uint32]) -> NDArray[np.uint64]:
        bits = pad(shared.view(torch.int32), (0, -len(shared) % len(keys))).long() & 0xFFFFFFFF
        sums = (bits.view(-1, len(keys)) * torch.from_numpy(keys.astype(np.int64)).to(shared.device)).sum(1)
        return sums.cpu().numpy().view(np.uint64)


def _padded_tiles(tiling: Tiling, block: Tensor) -> Tensor:
    """One tile to a row. Ragged tiles are filled with zeros, which are never chosen."""
    height, width = min(tiling.rows, tiling.tile_rows), min(tiling.cols, tiling.tile_cols)
    matrix = pad(block.view(tiling.rows, tiling.cols), (0, -tiling.cols % width, 0, -tiling.rows % height))
    return matrix.view(len(matrix) // height, height, -1, width).transpose(1, 2).reshape(-1, height * width)


def _offsets(tiling: Tiling, positions: Positions) -> Tensor:
    tile = np.searchsorted(tiling.starts, positions, side="right") - 1
    row, col = np.divmod(positions - tiling.starts[tile], tiling.tiles[tile, 2])
    return torch.from_numpy(tiling.tiles[tile, 0] + row * tiling.cols + col)
