"""The two 2-bit quantizers. Their statistics are integer sums, so no summation order can change a byte."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sparseloco.algorithm.limits import LARGEST, SMALLEST

Levels = NDArray[np.float32]  # four of them
Codes = NDArray[np.uint8]  # for each value, the number of its level
Quantizer = Callable[[NDArray[np.float32]], tuple[Levels, Codes]]

_BIN_SHIFT = 18  # a histogram bin is a float's exponent and five leading mantissa bits
_FIXED_BITS = 30


def lloyd(values: NDArray[np.float32]) -> tuple[Levels, Codes]:
    """Sign times two magnitudes, split at the histogram edge with the least squared error."""
    bits = values.view(np.int32) & 0x7FFFFFFF
    bins = (bits >> _BIN_SHIFT).astype(np.intp)
    counts = np.bincount(bins)
    excess = np.bincount(bins, bits & ((1 << _BIN_SHIFT) - 1))  # integers below 2**53, so exact
    used = np.flatnonzero(counts)
    edges = (used << _BIN_SHIFT).astype(np.int32).view(np.float32)
    sums = np.cumsum(counts[used] * edges.astype(np.float64) + excess[used] * np.spacing(edges).astype(np.float64))
    sizes = np.cumsum(counts[used])
    if len(used) == 1:
        low = high = sums[0] / sizes[0]
        split = 0
    else:
        lows, highs = sums[:-1] / sizes[:-1], (sums[-1] - sums[:-1]) / (sizes[-1] - sizes[:-1])
        split = int(np.argmax(lows * lows * sizes[:-1] + highs * highs * (sizes[-1] - sizes[:-1])))
        low, high = lows[split], highs[split]
    large = (bins > used[split]).view(np.uint8)
    codes = (large + 2) ^ ((values < 0).view(np.uint8) * 3)
    return _table([-high, -low, low, high]), codes.astype(np.uint8, copy=False)


def sigma(values: NDArray[np.float32]) -> tuple[Levels, Codes]:
    """The paper's quantizer: bins 1.5 standard deviations wide, each decoded to its members' mean."""
    unit = math.ldexp(1, math.frexp(float(np.abs(values).max()))[1] - _FIXED_BITS)
    fixed = np.rint(values.astype(np.float64) / unit).astype(np.int64)
    count, total, squares = len(fixed), int(fixed.sum()), fixed * fixed
    square_total = (int((squares >> _FIXED_BITS).sum()) << _FIXED_BITS) + int((squares & (2**_FIXED_BITS - 1)).sum())
    width = 1.5 * math.sqrt((count * square_total - total * total) / max(1, count * (count - 1)))
    codes = np.zeros(count, np.uint8)
    for edge in (-1.5, -0.5, 0.5):
        codes += fixed > math.floor(total / count + edge * width)
    members = [fixed[codes == code] for code in range(4)]
    return _table([int(member.sum()) / max(1, len(member)) * unit for member in members]), codes


def _table(means: list[float]) -> Levels:
    # On one grid, the last place of the largest, the levels pass through the receivers' fixed point unrounded.
    levels = np.clip(means, -LARGEST, LARGEST)
    grid = math.ldexp(1, math.frexp(float(np.abs(levels).max()))[1] - 24)
    levels = np.rint(levels / grid) * grid
    return np.where(np.abs(levels) < SMALLEST, 0, levels).astype(np.float32)


QUANTIZERS: dict[str, Quantizer] = {"lloyd": lloyd, "sigma": sigma}
