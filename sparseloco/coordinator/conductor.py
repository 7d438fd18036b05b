"""The shell around the round logic: it gives it the time and carries out its effects."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from sparseloco.coordinator import events, rounds
from sparseloco.coordinator.checks import Checker
from sparseloco.coordinator.keeper import Keeper
from sparseloco.coordinator.metrics import CoordinatorMetrics
from sparseloco.errors import ConflictError
from sparseloco.protocol.messages import News, Poll
from sparseloco.protocol.records import Commitment, Opening
from sparseloco.protocol.signing import Identity
from sparseloco.storage import keys
from sparseloco.storage.source import PatientStore
from sparseloco.tasks import cancel

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_LONGEST_POLL = 20.0  # seconds; under the idle limit of common proxies
_CHECKS_AT_ONCE = 8


class Conductor:
    def __init__(
        self,
        keeper: Keeper,
        checker: Checker,
        store: PatientStore,
        identity: Identity,
        metrics: CoordinatorMetrics,
        unsealed: Opening | None,
    ) -> None:
        resumed = (unsealed, _new_attempt()) if unsealed else None
        self.machine = rounds.RoundMachine(keeper.replica.head, resumed, time.monotonic())
        self.keeper = keeper
        self._checker = checker
        self._store = store
        self._identity = identity
        self._metrics = metrics
        self._opened = time.monotonic()
        self._news = asyncio.Event()  # set and replaced whenever a waiting poll may have something to hear
        self._weights = asyncio.Lock()
        self._turns = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()
        self._checks: list[asyncio.Task[None]] = []

    async def run(self) -> NoReturn:
        """Keep time, and raise the first failure of any effect."""
        self._start(self._resume())
        try:
            while True:
                for task in [task for task in self._tasks if task.done()]:
                    self._tasks.remove(task)
                    if not task.cancelled():
                        task.result()
                self.tell(events.Tick())
                await asyncio.sleep(_TICK_SECONDS)
        except ConflictError as error:
            raise ConflictError(f"another coordinator is writing to this run, so this one stops: {error}") from None
        finally:
            await cancel(*self._tasks)

    def tell(self, event: events.Event) -> None:
        for effect in self.machine.handle(event, time.monotonic()):
            match effect:
                case events.Open(opening):
                    self._start(self._open(opening))
                case events.Check():
                    self._checks.append(self._start(self._check(effect)))
                case events.Seal():
                    self._start(self._seal(effect))
        if isinstance(event, events.Opened | events.Published):
            self._news.set()
            self._news = asyncio.Event()

    async def poll(self, node: bytes, poll: Poll) -> News:
        self.tell(events.Heard(node, poll.applied))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._hold):
                while poll.wait and self._is_known(self._news_for(node), poll):
                    await self._news.wait()
        return self._news_for(node)

    def _news_for(self, node: bytes) -> News:
        work = self.machine.work_for(node, time.monotonic())
        return News(head=self.machine.head.record.sequence, work=work, hold=self._hold)

    @property
    def _hold(self) -> float:
        # Short enough for a node to notice a lost poll, and send another, before it counts as gone.
        return min(_LONGEST_POLL, self.machine.head.record.settings.rounds.silence / 4)

    @staticmethod
    def _is_known(news: News, poll: Poll) -> bool:
        return (news.head, news.work.attempt if news.work else None) == (poll.head, poll.attempt)

    def _start(self, effect: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(effect)
        self._tasks.add(task)
        return task

    async def _resume(self) -> None:
        async with self._weights:
            await self.keeper.resume()

    async def _open(self, opening: Opening) -> None:
        await self._store.create(keys.opening(self.machine.head.record.sequence + 1), self._identity.sign(opening))
        self._opened = time.monotonic()
        self.tell(events.Opened(opening, _new_attempt()))

    async def _check(self, check: events.Check) -> None:
        async with self._turns:
            result = await self._checker.check(check.head, check.commitment)
        self.tell(events.Checked(Commitment.peek(check.commitment).attempt, result))

    async def _seal(self, decision: events.Seal) -> None:
        await cancel(*self._checks)  # of spare payloads
        self._checks.clear()
        async with self._weights:
            sealed = await self.keeper.seal(decision)
            self.tell(events.Published(sealed))
            record = sealed.record
            self._metrics.count_round(record, time.monotonic() - self._opened)
            tally = Counter(verdict.outcome for verdict in record.verdicts)
            said = ", ".join(f"{count} {outcome}" for outcome, count in tally.most_common())
            log.info(
                "Round %d of %d is sealed (%s): %s",
                record.round,
                record.last_round,
                record.fingerprint,
                said,
            )
            await self.keeper.apply(sealed)
        if record.ends_run:
            log.info("The run is finished. It stays open to verify and export until this coordinator is stopped")


def _new_attempt() -> bytes:
    return secrets.token_bytes(8)
