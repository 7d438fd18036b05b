"""Median clipping: no sender's tensor counts for more than a typical sender's."""

import math
from collections.abc import Mapping, Sequence
from statistics import median_high, median_low

Norms = Mapping[str, float]  # by tensor

RECENT_ROUNDS = 4
_TRUSTED_SENDERS = 3  # fewer cannot outvote one bad sender
MOST_GROWTH = 4.0  # honest norms about triple from the first round of warm-up to the second

_USUAL_CHANGE = 1e-3  # of a weight in one round, as a root mean square, where nothing better is known


def total_norm(norms: Norms) -> float:
    return math.sqrt(math.fsum(norm * norm for norm in norms.values()))


def usual_norm(elements: int, recent: Sequence[Norms]) -> float:
    """About the norm of a sound payload, for one who does not know the inner learning rate."""
    return median_high(map(total_norm, recent)) if recent else _USUAL_CHANGE * math.sqrt(elements)


def voters(norms: Sequence[Norms], usual: float) -> Sequence[Norms]:
    """The senders whose norms set the limits.

    Where half of them are far larger than the other half, as when one of two is broken, the median cannot tell which
    half is sound. The half that is nearer to the `usual` norm, by ratio, then decides alone.
    """
    ranked = sorted((own for own in norms if any(own.values())), key=lambda own: (total_norm(own), sorted(own.items())))
    if not ranked or len(ranked) % 2:
        return ranked
    half = len(ranked) // 2
    low, high = total_norm(ranked[half - 1]), total_norm(ranked[half])
    if high <= MOST_GROWTH * low:
        return ranked
    return ranked[half:] if low * high < usual * usual else ranked[:half]


def clip_limits(norms: Sequence[Norms], recent: Sequence[Norms]) -> dict[str, float]:
    """Each tensor's largest allowed norm, given the senders' norms and earlier rounds' limits."""
    limits = {}
    for name in norms[0] if norms else ():
        sent = [norm[name] for norm in norms if norm[name] > 0]
        if not sent:
            continue
        limits[name] = median_low(sent)
        earlier = [past[name] for past in recent[-RECENT_ROUNDS:] if name in past]
        if earlier and len(sent) < _TRUSTED_SENDERS:
            usual = median_high(earlier)
            limits[name] = min(max(limits[name], usual / MOST_GROWTH), MOST_GROWTH * usual)
    return limits


def clip_factors(norms: Norms, limits: Norms) -> dict[str, float]:
    """What scales each of one sender's tensors down to its limit. Tensors within it are left out."""
    return {name: limit / norms[name] for name, limit in limits.items() if norms[name] > limit}
