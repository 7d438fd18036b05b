"""Replaying a whole run, to check everything that was signed for it."""

from collections.abc import Callable, Sequence

from sparseloco.algorithm.clipping import Norms, clip_factors, clip_limits
from sparseloco.errors import LedgerError
from sparseloco.protocol.data_ledger import count_samples
from sparseloco.protocol.records import Commitment, Evaluation, Opening, Record, Sealed
from sparseloco.replica.replica import Replica
from sparseloco.storage import keys
from sparseloco.storage.source import Run, fetch_document


async def audit(replica: Replica, progress: Callable[[int, int], None]) -> None:
    """Take `replica` from the first weights to the last record, or raise the first thing that is wrong."""
    run = replica.run
    catalog = await run.source.catalog()
    head = catalog.head or 0
    if (latest := max((0, *catalog.checkpoints, *catalog.evaluations))) > head:
        raise LedgerError(f"the ledger ends at record {head}, but the store has traces of record {latest}")
    checkpoints, evaluations = set(catalog.checkpoints), set(catalog.evaluations)
    await replica.load(0)
    for sequence in range(head + 1):
        if sequence:
            before = replica.head
            norms = await replica.advance()
            opening = await fetch_document(run.source, keys.opening(sequence), Opening, run.coordinator)
            _check_accounts(before, opening, replica.head.record)
            _check_clipping(before.record, norms, replica.head.record)
        if sequence in checkpoints:
            await replica.load(sequence)  # it must have the fingerprint that the replay just reached
        if sequence in evaluations:
            await _check_evaluation(run, replica.head)
        progress(sequence, head)


def _check_accounts(before: Sealed, opening: Opening, record: Record) -> None:
    seats = {seat.node: seat.ranges for seat in opening.seats}
    weights = {Commitment.peek(part.commitment).node: part.weight for part in record.contributions}
    gathered = {verdict.node for verdict in record.verdicts if verdict.outcome == "gathered"}
    unused = [span for node, ranges in seats.items() if node not in gathered for span in ranges]
    claims = {
        "opening": opening.previous == before.digest,
        "verdicts": sorted(verdict.node for verdict in record.verdicts) == sorted(seats),
        "weights": weights == {node: count_samples(seats.get(node, ())) for node in gathered},
        "gathered set": len(weights) == len(record.contributions) <= before.record.settings.rounds.gather,
        "samples": record.samples == before.record.samples + sum(weights.values()),
        "data ledger": record.data == opening.data.give_back(unused),
    }
    for what, holds in claims.items():
        if not holds:
            raise LedgerError(f"record {record.sequence} does not add up in its {what}")


def _check_clipping(before: Record, norms: Sequence[Norms], record: Record) -> None:
    limits = clip_limits(norms, before.limits) if before.settings.outer.clip else {}
    if [part.factors for part in record.contributions] != [clip_factors(norm, limits) for norm in norms]:
        raise LedgerError(f"record {record.sequence} has clipping factors that its payloads do not give")


async def _check_evaluation(run: Run, sealed: Sealed) -> None:
    record = sealed.record
    found = await fetch_document(run.source, keys.evaluation(record.sequence), Evaluation, run.coordinator)
    if (found.record, found.fingerprint) != (sealed.digest, record.fingerprint):
        raise LedgerError(f"evaluation {record.sequence} was made of other weights")
