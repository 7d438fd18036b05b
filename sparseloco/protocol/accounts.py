"""How one record leads to the next. The coordinator writes by these rules, and `verify` checks by them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sparseloco.algorithm.clipping import RECENT_ROUNDS, Norms, clip_factors, clip_limits
from sparseloco.protocol.data_ledger import count_samples
from sparseloco.protocol.records import Contribution, Opening, Record, Sealed, Seat, Verdict


@dataclass(frozen=True)
class Valid:
    """A payload that passed every check."""

    node: bytes
    commitment: bytes
    norms: Norms
    kept: bool = False  # whether the coordinator stored its own copy


def open_round(head: Sealed, nodes: Iterable[bytes]) -> Opening:
    seats, data = [], head.record.data
    for node in nodes:
        ranges, data = data.take(head.record.settings.inner.samples)
        seats.append(Seat(node=node, ranges=ranges))
    return Opening(previous=head.digest, seats=tuple(seats), data=data)


def close_round(head: Sealed, opening: Opening, gathered: Sequence[Valid], verdicts: Sequence[Verdict]) -> Record:
    """The next record, but for its fingerprint, which is still the old one."""
    before = head.record
    seats = {seat.node: seat.ranges for seat in opening.seats}
    limits = clip_limits([valid.norms for valid in gathered], before.limits) if before.settings.outer.clip else {}
    contributions = tuple(
        Contribution(
            commitment=valid.commitment,
            weight=count_samples(seats.pop(valid.node)),
            factors=clip_factors(valid.norms, limits),
            kept=valid.kept,
        )
        for valid in gathered
    )
    return Record(
        kind="round",
        sequence=before.sequence + 1,
        previous=head.digest,
        settings=before.settings,
        round=before.round + 1,
        empty_rounds=before.empty_rounds + (0 if gathered else 1),
        step=before.step + (before.settings.inner.steps if gathered else 0),
        samples=before.samples + sum(part.weight for part in contributions),
        data=opening.data.give_back(span for unused in seats.values() for span in unused),
        contributions=contributions,
        verdicts=tuple(verdicts),
        limits=(*before.limits, limits)[-RECENT_ROUNDS:] if limits else before.limits,
        fingerprint=before.fingerprint,
    )
