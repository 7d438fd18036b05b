"""A participant's moves in a round: catch up, get work, compress, submit."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from sparseloco.algorithm.compressor import Compressor
from sparseloco.client.connection import Connection
from sparseloco.client.presence import Presence
from sparseloco.errors import RefusedError, printable
from sparseloco.protocol.messages import Commit, Done, News, Withdraw, Work
from sparseloco.protocol.records import Commitment, Record, Verdict
from sparseloco.protocol.wire import Blob
from sparseloco.replica.replica import DivergedError, Replica
from sparseloco.tasks import compute, gather, race

log = logging.getLogger(__name__)

_UPLOADS_AT_ONCE = 4


@dataclass(frozen=True)
class _Payload:
    sequence: int
    segments: tuple[Blob, ...]  # in the spool


class Participant:
    """`on_record` hears of each round as it is applied, with this node's verdict if it had a seat."""

    def __init__(
        self,
        connection: Connection,
        presence: Presence,
        replica: Replica,
        on_record: Callable[[Record, Verdict | None], None],
    ) -> None:
        self.replica = replica
        self.repairs = 0
        self._connection = connection
        self._presence = presence
        self._on_record = on_record
        self._compressor = Compressor(replica.weights)
        self._payload: _Payload | None = None
        self._answered: bytes | None = None  # the last attempt that needs nothing more from this node

    @property
    def record(self) -> Record:
        return self.replica.head.record

    async def catch_up(self) -> None:
        """Gather and apply every sealed round that the weights lack."""
        self._presence.report(self.replica.sequence)
        while self.replica.sequence < self._presence.news.head:
            await self._advance()  # before any shortcut, because this record has the verdict on the last work
            await self._take_shortcut()
            self._presence.report(self.replica.sequence)

    async def next_work(self) -> Work | None:
        """This node's work on its present weights, or None once there is a round to catch up with."""

        def calls_for_action(news: News) -> bool:
            fresh = news.work is not None and news.work.attempt != self._answered
            return news.head > self.replica.sequence or (fresh and news.head == self.replica.sequence)

        await self._presence.until(calls_for_action)
        news = self._presence.news
        return news.work if news.head == self.replica.sequence else None

    async def unless_sealed(self, work: Work, effort: Awaitable[None]) -> None:
        """Make the effort, but drop it as soon as its round is sealed."""
        await race(effort, self._presence.until(lambda news: news.head >= work.sequence))

    def has_payload(self, work: Work) -> bool:
        """True when a restarted coordinator asks again. The error buffer advances once a round."""
        return self._payload is not None and self._payload.sequence == work.sequence

    async def compress(self, work: Work, trained: Mapping[str, Tensor]) -> None:
        """Raises UpdateError, with the error buffer untouched, if the trained weights are unusable."""
        outer = self.record.settings.outer

        def spool_segments() -> _Payload:
            segments = []
            for data in self._compressor.compress(trained, outer.top_k, outer.error_decay, outer.quantizer):
                segments.append(Blob.of(data))
                self.replica.spool.put(work.sequence, segments[-1], data)
            return _Payload(work.sequence, tuple(segments))

        self._payload = await compute(spool_segments)

    async def submit(self, work: Work) -> None:
        assert self._payload is not None
        segments, identity = self._payload.segments, self._connection.identity
        commitment = Commitment(
            run=self.replica.run.id,
            previous=self.replica.head.digest,
            attempt=work.attempt,
            node=identity.public,
            segments=segments,
        )

        async def upload(index: int) -> None:
            data = await asyncio.to_thread(self.replica.spool.get, work.sequence, segments[index])
            await self._connection.upload(work.attempt, index, segments[index], data)

        async def upload_and_commit() -> None:
            await gather(*map(upload, range(len(segments))), at_once=_UPLOADS_AT_ONCE)
            await self._connection.call(Commit(commitment=identity.sign(commitment)), Done)

        await self._answer(work, upload_and_commit())

    async def withdraw(self, work: Work, reason: str) -> None:
        call = Withdraw(attempt=work.attempt, reason=printable(reason, 300))
        await self._answer(work, self._connection.call(call, Done))

    async def _answer(self, work: Work, calls: Awaitable[object]) -> None:
        try:
            await calls
        except RefusedError as refusal:
            if refusal.code != "closed":  # for that, a verdict or a new attempt will follow
                raise
        self._answered = work.attempt

    async def _advance(self) -> None:
        target = self.replica.sequence + 1
        try:
            await self.replica.advance()
        except DivergedError as error:
            log.warning("Repairing the weights from a checkpoint: %s", error)
            self.repairs += 1
            checkpoints = (await self._connection.catalog()).checkpoints
            await self.replica.restore([sequence for sequence in checkpoints if sequence <= target])
            while self.replica.sequence < target:
                await self.replica.advance()
        node = self._connection.identity.public
        self._on_record(self.record, next((found for found in self.record.verdicts if found.node == node), None))

    async def _take_shortcut(self) -> None:
        """Load a checkpoint if that is a smaller download than the rounds before it."""
        round_bytes = self.record.payload_bytes

        def pays(sequence: int) -> bool:
            return (sequence - self.replica.sequence) * round_bytes > 4 * self.replica.weights.layout.size

        if pays(self._presence.news.head):
            checkpoints = sorted(set((await self._connection.catalog()).checkpoints) - self.replica.unusable)
            if checkpoints and pays(checkpoints[-1]):
                await self.replica.restore(checkpoints)
