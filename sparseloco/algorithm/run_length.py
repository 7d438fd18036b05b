"""The error decay and k that suit a run of a given number of rounds."""

import math

_LEAST_SENT = 3072  # entries of each tile of 4096 that one node sends over a whole run


def error_decay_for(rounds: int) -> float:
    """The shorter the run, the faster its weights move on, and the sooner what waits in the error buffer goes stale."""
    return round(min(0.95, max(0.5, 1 - 1.5 / math.sqrt(rounds))), 2)


def usual_error_decay(average: str) -> float:
    """For a run of unknown length. The paper's rules keep the paper's value."""
    return 0.85 if average == "orthogonal" else 0.95


def top_k_for(rounds: int, least: int = 128) -> int:
    """`least`, doubled as often as a run of few rounds needs, since it would end with most weights never sent."""
    return least if least * rounds >= _LEAST_SENT else top_k_for(rounds, 2 * least)
