"""Compiled loops over one block. They check no bounds: callers pass validated input.

The signatures make numba compile, or load from its cache, at import and never in the middle of a
round. Fast-math stays off, so every operation is rounded exactly as written. Indices are unsigned
where it matters, since numba's handling of negative ones keeps a loop from being vectorised.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32, int32, int64, uint32, uint64
from numpy.typing import NDArray

from sparseloco.algorithm.limits import SMALLEST

Array = NDArray[Any]

_OPTIONS = {"nogil": True, "cache": True, "error_model": "numpy"}
_INFINITY_BITS = 0x7F800000


@njit("b1(f4[::1], f4[::1], f4)", **_OPTIONS)
def within(shared: Array, trained: Array, limit: float) -> bool:
    sound = True
    for i in range(len(shared)):
        sound &= abs(shared[i] - trained[i]) <= limit
    return sound


@njit(**_OPTIONS)
def _feed_back(error: Array, shared: Array, trained: Array, decay: float) -> None:
    for i in range(len(error)):
        value = error[i] * decay + (shared[i] - trained[i])
        error[i] = float32(0) if abs(value) < float32(SMALLEST) else value


@njit(**_OPTIONS)
def _count_from(bits: Array, size: int, least: int) -> int:
    count, bound = int32(0), int32(least)
    for i in range(size):
        count = int32(count + (int32(bits[i] & 0x7FFFFFFF) >= bound))
    return count  # type: ignore[return-value]


@njit(**_OPTIONS)
def _threshold(bits: Array, size: int, quota: int, guess: int) -> tuple[int, int]:
    """Magnitude bits above which every entry is chosen, and how many equal to them fill the quota.

    Magnitudes order as their bits do. The search gallops away from `guess`, then bisects.
    """
    low, high, above = 0, _INFINITY_BITS, 0
    probe, stride = max(guess, 1), 1 << 18
    while high - low > 1:
        count = _count_from(bits, size, probe)
        if count == quota:
            return probe - 1, 0
        if count > quota:
            low, probe = probe, probe + stride
        else:
            high, above, probe = probe, count, max(probe - stride, 1)
        if low < probe < high and (low == 0 or high == _INFINITY_BITS):
            stride *= 4
        else:
            probe = (low + high) // 2
    return low, quota - above if low else 0


@njit("i8(f4[::1], f4[::1], f4[::1], f4, i8[:, ::1], i8, i8[::1], i4[::1], f4[::1])", **_OPTIONS)
def select(
    error: Array,
    shared: Array,
    trained: Array,
    decay: float,
    tiles: Array,
    cols: int,
    quotas: Array,
    positions: Array,
    values: Array,
) -> int:
    tile = np.empty(tiles[0, 1] * tiles[0, 2], float32)
    bits = tile.view(int32)
    count = start = threshold = 0
    for t in range(len(tiles)):
        corner, height, width = tiles[t, 0], tiles[t, 1], tiles[t, 2]
        if corner % cols == 0:  # a whole tile row streams through memory and stays in cache for its tiles
            end = corner + height * cols
            _feed_back(error[corner:end], shared[corner:end], trained[corner:end], decay)
        for row in range(height):
            source, target = uint64(corner + row * cols), uint64(row * width)
            for col in range(uint64(width)):
                tile[target + col] = error[source + col]
        size, first = height * width, count
        threshold, ties = _threshold(bits, size, quotas[t], threshold)
        if ties:
            for i in range(size):
                magnitude = bits[i] & 0x7FFFFFFF
                tied = (magnitude == threshold) & (ties > 0)
                ties -= tied
                positions[uint64(count)] = i
                count += (magnitude > threshold) | tied
        else:
            for i in range(size):
                positions[uint64(count)] = i
                count += (bits[i] & 0x7FFFFFFF) > threshold
        for i in range(first, count):
            values[i] = tile[positions[i]]
            positions[i] += start
        start += size
    return count


@njit("void(f4[::1], i8[:, ::1], i8, i4[::1], i4[::1], f4[::1])", **_OPTIONS)
def subtract(error: Array, tiles: Array, cols: int, starts: Array, positions: Array, values: Array) -> None:
    t = 0
    for i in range(len(positions)):
        while positions[i] >= starts[t + 1]:
            t += 1
        place, width = uint32(positions[i] - starts[t]), uint32(tiles[t, 2])
        row = int64(place // width)
        error[tiles[t, 0] + row * (cols - int64(width)) + int64(place)] -= values[i]


@njit("i8(i4[::1], i8, u8[::1], u8[::1])", **_OPTIONS)
def encode(positions: Array, rice: int, remainders: Array, unary: Array) -> int:
    previous, end = -1, 0
    for i in range(len(positions)):
        gap = positions[i] - previous - 1
        previous = positions[i]
        remainder, word, shift = uint64(gap & ((1 << rice) - 1)), uint64(i * rice >> 6), uint64(i * rice & 63)
        remainders[word] |= remainder << shift
        remainders[word + uint64(1)] = remainder >> uint64(1) >> (uint64(63) - shift)
        end += gap >> rice
        unary[uint64(end >> 6)] |= uint64(1) << uint64(end & 63)
        end += 1
    return end


@njit("i8(u8[::1], u8[::1], i8, i4[::1])", **_OPTIONS)
def decode(remainders: Array, unary: Array, rice: int, positions: Array) -> int:
    mask = uint64((1 << rice) - 1)
    i, position = 0, -1
    total: Any = 0
    for index in range(len(unary)):
        ones = unary[index]
        while ones:
            word, shift = uint64(i * rice >> 6), uint64(i * rice & 63)
            ahead = remainders[word + uint64(1)] << uint64(1) << (uint64(63) - shift)
            total += int64((remainders[word] >> shift | ahead) & mask)
            position = ((index * 64 + int64(trailing_zeros(ones)) - i) << rice) + total + i
            positions[uint64(i)] = position
            ones &= ones - uint64(1)
            i += 1
    return position


@njit("void(f4[::1], i8[:, ::1], i8, i4[::1], i4[::1], i8[::1], u1[::1], i8[::1], i8[:, ::1], f4)", **_OPTIONS)
def step(
    shared: Array,
    tiles: Array,
    cols: int,
    starts: Array,
    positions: Array,
    first_position: Array,
    codes: Array,
    first_code: Array,
    terms: Array,
    scale: float,
) -> None:
    sums = np.zeros(tiles[0, 1] * tiles[0, 2], int64)
    cursors = np.zeros(len(terms), int64)
    for t in range(len(tiles)):
        start, stop = starts[t], starts[t + 1]
        for sender in range(len(terms)):
            i, base, code_base = cursors[sender], first_position[sender], first_code[sender]
            count = first_position[sender + 1] - base
            while i < count and positions[uint64(base + i)] < stop:
                code = codes[uint64(code_base + (i >> 2))] >> (2 * (i & 3)) & 3
                sums[uint64(positions[uint64(base + i)] - start)] += terms[sender, code]
                i += 1
            cursors[sender] = i
        corner, height, width = tiles[t, 0], tiles[t, 1], tiles[t, 2]
        for row in range(height):
            source, target = uint64(row * width), uint64(corner + row * cols)
            for col in range(uint64(width)):
                total, weight = sums[source + col], shared[target + col]
                change = float32(int32(total >> 32)) / float32(max(int32(total), int32(1))) * scale
                shared[target + col] = weight if abs(change) < float32(SMALLEST) else weight - change
        sums[:] = 0


@njit("void(u4[::1], u4[::1], u8[::1])", **_OPTIONS)
def row_sums(bits: Array, keys: Array, sums: Array) -> None:
    for row in range(len(sums)):
        run = bits[row * len(keys) : (row + 1) * len(keys)]
        total = uint64(0)
        for i in range(len(run)):
            total += uint64(run[i]) * uint64(keys[i])
        sums[row] = total
