"""One block's bytes: a table of levels, 2-bit codes and Rice-coded positions. See docs/payload-format.md."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from sparseloco.algorithm.kernels import Bytes, Kernels, Positions
from sparseloco.algorithm.layout import Block
from sparseloco.algorithm.limits import LARGEST, SMALLEST
from sparseloco.algorithm.quantizer import Codes, Levels
from sparseloco.errors import PayloadError

_HEADER = struct.Struct("<IB16s")  # entries, Rice parameter, four float32 levels
_MAX_RICE = 27
_CODE_COUNTS = (((np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3)[:, :, None] == np.arange(4)).sum(1)


@dataclass(frozen=True)
class SparseBlock:
    """A decoded and validated block."""

    levels: Levels
    positions: Positions
    codes: Bytes  # four to a byte

    def sum_of_squares(self) -> float:
        counts = np.bincount(self.codes, minlength=256) @ _CODE_COUNTS
        counts[0] -= -len(self.positions) % 4  # padding
        return math.fsum(int(n) * (level * level) for n, level in zip(counts, self.levels.tolist(), strict=True))


_EMPTY = SparseBlock(np.zeros(4, np.float32), np.zeros(0, np.int32), np.zeros(0, np.uint8))


def max_block_bytes(block: Block, top_k: int) -> int:
    count = int(block.tiling.quotas(top_k).sum())
    bits = _most_bits(count, block.size, _rice_parameter(count, block.size))
    return _HEADER.size + bits // 8 + 3  # each stream is padded to a byte


def write_block(block: Block, levels: Levels, positions: Positions, codes: Codes, kernels: Kernels) -> bytes:
    """The bytes of a block with at least one entry. A block with none has no bytes."""
    rice = _rice_parameter(len(positions), block.size)
    fours = np.zeros((len(codes) + 3) // 4, np.uint32)
    fours.view(np.uint8)[: len(codes)] = codes
    packed = (fours | fours >> 6 | fours >> 12 | fours >> 18).astype(np.uint8)
    streams = (packed, *kernels.encode(positions, rice))
    return _HEADER.pack(len(positions), rice, levels.tobytes()) + b"".join(stream.tobytes() for stream in streams)


def read_block(block: Block, data: memoryview, top_k: int, kernels: Kernels) -> SparseBlock:
    if not data:
        return _EMPTY
    if len(data) < _HEADER.size:
        raise _refusal(block, "is truncated")
    count, rice, table = _HEADER.unpack_from(data)
    levels = np.frombuffer(table, np.float32)
    _check_levels(block, levels)
    quotas = block.tiling.quotas(top_k)
    if not 0 < count <= quotas.sum():
        raise _refusal(block, f"has {count} entries, where k={top_k} allows 1 to {quotas.sum()}")
    if rice > _MAX_RICE:
        raise _refusal(block, f"has the Rice parameter {rice}, above {_MAX_RICE}")

    body = np.frombuffer(data, np.uint8, offset=_HEADER.size)
    codes_end = (count + 3) // 4
    remainders_end = codes_end + (count * rice + 7) // 8
    codes, remainders, unary = body[:codes_end], body[codes_end:remainders_end], body[remainders_end:]
    if np.bitwise_count(unary).sum() != count:
        raise _refusal(block, f"does not hold the {count} positions it declares")
    if unary[-1] == 0 or _padding(codes, 2 * count) or _padding(remainders, rice * count):
        raise _refusal(block, "has stray data in its padding")

    positions, last = kernels.decode(remainders, unary, count, rice)
    if last >= block.size:
        raise _refusal(block, f"has a position out of range: {last} of {block.size}")
    if (np.diff(np.searchsorted(positions, block.tiling.starts)) > quotas).any():
        raise _refusal(block, f"has a tile with more entries than k={top_k} allows")
    return SparseBlock(levels, positions, codes)


def _check_levels(block: Block, levels: Levels) -> None:
    if not np.isfinite(levels).all():
        raise _refusal(block, "has a non-finite level")
    # Compared as bits, because a processor that flushes subnormals would take them for zero.
    magnitudes = levels.view(np.int32) & 0x7FFFFFFF
    least, most = np.array([SMALLEST, LARGEST], np.float32).view(np.int32)
    if ((magnitudes > most) | ((magnitudes > 0) & (magnitudes < least))).any():
        raise _refusal(block, "has a level out of range: magnitudes are 0, or from 2**-100 to 2**30")


def _most_bits(count: int, size: int, rice: int) -> int:
    return count * (3 + rice) + ((size - count) >> rice)


def _rice_parameter(count: int, size: int) -> int:
    return min(range(_MAX_RICE + 1), key=lambda rice: _most_bits(count, size, rice))


def _padding(stream: Bytes, bits: int) -> int:
    return int(stream[-1]) >> bits % 8 if bits % 8 else 0


def _refusal(block: Block, problem: str) -> PayloadError:
    return PayloadError(f"block {block.label!r} {problem}")
