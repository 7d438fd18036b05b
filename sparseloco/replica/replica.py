"""One copy of the shared weights, and the record that it stands at."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sparseloco.algorithm.aggregation import Average, Sender, measure
from sparseloco.algorithm.clipping import Norms
from sparseloco.algorithm.kernels import choose_kernels
from sparseloco.algorithm.layout import Layout
from sparseloco.algorithm.weights import Weights
from sparseloco.errors import CorruptObjectError, InputError, LedgerError, MissingObjectError, ProtocolError
from sparseloco.protocol.messages import Catalog
from sparseloco.protocol.records import Checkpoint, Commitment, Contribution, RunSpec, Sealed
from sparseloco.protocol.wire import Blob
from sparseloco.replica.checkpoints import read_shards
from sparseloco.replica.spool import Spool
from sparseloco.storage import keys
from sparseloco.storage.source import Run, fetch_document
from sparseloco.tasks import compute, gather

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8


class DivergedError(LedgerError):
    """These weights do not have the recorded fingerprint."""


def blank_weights(spec: RunSpec, device: torch.device) -> Weights:
    return weights_over({name: torch.empty(shape, device=device) for name, shape in spec.tensors.items()})


def weights_over(tensors: Mapping[str, Tensor]) -> Weights:
    layout = Layout({name: tensor.shape for name, tensor in tensors.items()})
    return Weights(tensors, layout, choose_kernels(tensor.device for tensor in tensors.values()))


class Replica:
    """Call `load` or `restore` first."""

    head: Sealed

    def __init__(self, run: Run, weights: Weights, spool: Spool) -> None:
        if weights.layout.shapes != run.spec.tensors:
            raise InputError("the model built here has other tensors than the run's; check the transformers version")
        self.run = run
        self.weights = weights
        self.spool = spool
        self.unusable: set[int] = set()  # checkpoints that failed to load

    @property
    def sequence(self) -> int:
        return self.head.record.sequence

    async def load(self, sequence: int) -> None:
        """Replace the weights with the checkpoint at this record."""
        sealed = await self.run.record(sequence)
        await read_shards(self.weights, self.run.source, sequence, await self._shards(sealed))
        await self._arrive_at(sealed)

    async def restore(self, checkpoints: Sequence[int]) -> None:
        """Load the newest of these checkpoints that is intact, or else the first weights."""
        for sequence in sorted(set(checkpoints) - self.unusable, reverse=True):
            try:
                return await self.load(sequence)
            except (CorruptObjectError, MissingObjectError, ProtocolError, LedgerError) as error:
                log.warning("Checkpoint %d is unusable, so an older one will do: %s", sequence, error)
                self.unusable.add(sequence)
        return await self.load(0)

    async def load_latest(self) -> Catalog:
        """Reach the newest record, and return the catalog that led there."""
        catalog = await self.run.source.catalog()
        await self.restore(catalog.checkpoints)
        while self.sequence < (catalog.head or 0):
            await self.advance()
        return catalog

    async def advance(self) -> Sequence[Norms]:
        """Apply the next record and return its payloads' norms. All are validated before a weight moves."""
        sealed = await self.run.record(self.sequence + 1)
        sealed.require_follows(self.head)
        contributions = sealed.record.contributions
        await gather(*(self._fetch(contribution) for contribution in contributions), at_once=_DOWNLOADS_AT_ONCE)
        norms = [await compute(measure, self.weights, sender.segment) for sender in self._step(contributions).senders]
        await self.apply(sealed)
        return norms

    async def preview(self, contributions: Sequence[Contribution]) -> str:
        """The fingerprint that these spooled, validated payloads would lead to."""
        return await compute(self._step(contributions).preview, self.weights)

    async def apply(self, sealed: Sealed) -> None:
        """Step to the next record, whose payloads are spooled and validated."""
        await compute(self._step(sealed.record.contributions).apply, self.weights)
        await self._arrive_at(sealed)

    def _step(self, contributions: Sequence[Contribution]) -> Average:
        senders = []
        for part in contributions:
            segments = Commitment.peek(part.commitment).segments
            reader = self.spool.reader(self.weights.layout, self.sequence + 1, segments)
            senders.append(Sender(reader, part.weight, part.factors))
        outer = self.head.record.settings.outer
        return Average(senders, outer.lr, outer.average)

    async def _fetch(self, contribution: Contribution) -> None:
        sequence = self.sequence + 1
        claim = Commitment.open(contribution.commitment, Commitment.peek(contribution.commitment).node)
        expected = (self.run.id, self.head.digest, len(self.weights.layout.segments))
        if (claim.run, claim.previous, len(claim.segments)) != expected:
            raise LedgerError(f"record {sequence} holds a commitment that was made for another round")
        for index, segment in enumerate(claim.segments):
            uploaded = keys.upload(sequence, claim.attempt, claim.node, index, segment)
            key = keys.kept(sequence, segment) if contribution.kept else uploaded
            await self.spool.fetch(self.run.source, sequence, key, segment)

    async def _shards(self, sealed: Sealed) -> Sequence[Blob]:
        sequence = sealed.record.sequence
        if sequence == 0:
            return self.run.spec.weights
        checkpoint = await fetch_document(self.run.source, keys.checkpoint(sequence), Checkpoint, self.run.coordinator)
        if checkpoint.record != sealed.digest:
            raise LedgerError(f"checkpoint {sequence} was made for another record")
        return checkpoint.shards

    async def _arrive_at(self, sealed: Sealed) -> None:
        record = sealed.record
        await asyncio.to_thread(self.spool.clear, record.sequence)
        found = await compute(self.weights.fingerprint)
        if found != record.fingerprint:
            raise DivergedError(f"record {record.sequence} has fingerprint {record.fingerprint}, the weights {found}")
        self.head = sealed
