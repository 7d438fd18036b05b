"""The round logic: events and the time go in, effects come out. No I/O, clock or randomness.

    waiting --enough nodes are ready--> opening --Opened--> training --deadline--> checking
       ^                                                       |                      |
       +--------Published-------- sealing <---the gathered set is decided-------------+

- Seats go to ready nodes, longest unseated first.
- The gathered set is the first G valid payloads, in the order in which they were committed.
- It is decided when no later event could change it. Until the deadline, that means waiting for
  every seated node that is still heard from.
- Every seat gets a verdict.
- Empty rounds in a row are spaced further and further apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sparseloco.coordinator.events import (
    Check,
    Checked,
    Committed,
    Effect,
    Event,
    Heard,
    Left,
    Open,
    Opened,
    Published,
    Seal,
    Withdrew,
)
from sparseloco.errors import RefusedError
from sparseloco.protocol.accounts import Valid, open_round
from sparseloco.protocol.messages import Activity, Phase, Work
from sparseloco.protocol.records import Opening, Outcome, Sealed, Seat, Verdict

MUSTER_SECONDS = 20.0  # how long an idle run waits for nodes that are still loading
LONGEST_REST = 60.0  # seconds between empty rounds


@dataclass
class _Round:
    opening: Opening
    attempt: bytes
    opened: float
    seats: dict[bytes, Seat]
    commitments: dict[bytes, bytes] = field(default_factory=dict)  # in order of arrival
    results: dict[bytes, Valid | Verdict] = field(default_factory=dict)

    def awaits(self, node: bytes) -> bool:
        return node in self.seats and node not in self.commitments and node not in self.results


class RoundMachine:
    def __init__(self, head: Sealed, unsealed: tuple[Opening, bytes] | None, now: float) -> None:
        """`unsealed` is a round that was open before a restart, with a fresh attempt id."""
        self.head = head
        self.phase: Phase = "finished" if head.record.ends_run else "waiting"
        self._heard: dict[bytes, tuple[float, int | None]] = {}  # when, and at which record
        self._last_seated: dict[bytes, int] = {}
        self._round: _Round | None = None
        self._idle = True
        self._muster_ends: float | None = None
        self._next_rest = 0.0
        self._rest_ends = now
        if unsealed:
            self._heard = {seat.node: (now, None) for seat in unsealed[0].seats}  # time to reconnect
            self._begin(*unsealed, now)

    def handle(self, event: Event, now: float) -> list[Effect]:
        """Raises RefusedError, and changes nothing, for an answer that the round does not take."""
        effects: list[Effect] = []
        match event:
            case Heard(node, applied):
                self._hear(node, applied, now)
            case Left(node):
                self._heard.pop(node, None)
            case Opened(opening, attempt):
                self._begin(opening, attempt, now)
            case Committed():
                effects += self._commit(event, now)
            case Withdrew(node, attempt, reason):
                self.require_seat(node, attempt, now).results[node] = _verdict(node, "withdrew", reason)
                self._hear(node, self.head.record.sequence, now)
            case Checked(attempt, result) if self._round and self._round.attempt == attempt:
                self._round.results[result.node] = result
            case Published(sealed):
                self._move_on(sealed, now)
        if self.phase == "waiting":
            effects += self._try_to_open(now)
        elif self._round and self.phase in ("training", "checking"):
            effects += self._try_to_seal(self._round, now)
        return effects

    def work_for(self, node: bytes, now: float) -> Work | None:
        current = self._round
        if current is None or not current.awaits(node):
            return None
        sequence, seconds = self.head.record.sequence + 1, max(0.0, self._deadline(current) - now)
        return Work(attempt=current.attempt, sequence=sequence, ranges=current.seats[node].ranges, seconds=seconds)

    def require_seat(self, node: bytes, attempt: bytes, now: float) -> _Round:
        """The open round, if it still awaits this node's answer."""
        current = self._round
        if not current or current.attempt != attempt or self.phase != "training" or now >= self._deadline(current):
            raise RefusedError("closed", "this attempt at the round is over")
        if node not in current.seats:
            raise RefusedError("closed", "this node has no seat in the round")
        if not current.awaits(node):
            raise RefusedError("closed", "this node has already answered")
        return current

    def activity(self, node: bytes, now: float) -> Activity:
        if not self._is_present(node, now):
            return "away"
        if self._round and node in self._round.commitments:
            return "committed"
        if self._round and self._round.awaits(node):
            return "training"
        return "standing by" if self._is_ready(node) else "catching up"

    def _hear(self, node: bytes, applied: int | None, now: float) -> None:
        if applied is not None and node in self._heard:
            applied = max(applied, self._heard[node][1] or 0)  # polls may overtake each other
        self._heard[node] = now, applied

    def _move_on(self, sealed: Sealed, now: float) -> None:
        if sealed.record.empty_rounds > self.head.record.empty_rounds:
            self._rest_ends, self._next_rest = now + self._next_rest, min(LONGEST_REST, max(1, 2 * self._next_rest))
        else:
            self._next_rest = 0.0
        self.head, self._round = sealed, None
        self.phase = "finished" if sealed.record.ends_run else "waiting"

    def _is_present(self, node: bytes, now: float) -> bool:
        return node in self._heard and now - self._heard[node][0] < self.head.record.settings.rounds.silence

    def _is_ready(self, node: bytes) -> bool:
        applied = self._heard[node][1]  # one record behind is ready: it gathers while the next round opens
        return applied is not None and applied >= self.head.record.sequence - 1

    def _deadline(self, current: _Round) -> float:
        return current.opened + self.head.record.settings.rounds.deadline

    def _try_to_open(self, now: float) -> list[Effect]:
        if now < self._rest_ends:
            return []
        rules = self.head.record.settings.rounds
        self._heard = {node: heard for node, heard in self._heard.items() if self._is_present(node, now)}
        ready = [node for node in self._heard if self._is_ready(node)]
        room = rules.gather + rules.reserves
        if len(ready) < rules.min_nodes:
            self._idle, self._muster_ends = True, None
            return []
        if self._idle and len(ready) < min(room, len(self._heard)):
            self._muster_ends = self._muster_ends or now + MUSTER_SECONDS
            if now < self._muster_ends:
                return []
        self.phase = "opening"
        return [Open(open_round(self.head, sorted(ready, key=lambda node: self._last_seated.get(node, -1))[:room]))]

    def _begin(self, opening: Opening, attempt: bytes, now: float) -> None:
        self._round = _Round(opening, attempt, now, {seat.node: seat for seat in opening.seats})
        self._last_seated |= dict.fromkeys(self._round.seats, self.head.record.sequence)
        self._idle, self._muster_ends, self.phase = False, None, "training"

    def _commit(self, event: Committed, now: float) -> list[Effect]:
        if self._round and self._round.commitments.get(event.node) == event.commitment:
            return []  # a repeat after a lost reply
        self.require_seat(event.node, event.attempt, now).commitments[event.node] = event.commitment
        self._hear(event.node, self.head.record.sequence, now)  # it trained from that record
        return [Check(self.head, event.commitment)]

    def _try_to_seal(self, current: _Round, now: float) -> list[Effect]:
        limit = self.head.record.settings.rounds.gather
        if now >= self._deadline(current):
            self.phase = "checking"
        gathered: list[Valid] = []
        for node in current.commitments:
            if len(gathered) == limit:
                break
            if node not in current.results:
                return []
            if isinstance(result := current.results[node], Valid):
                gathered.append(result)
        unanswered = (node for node in current.seats if node not in current.results)
        if len(gathered) < limit and self.phase == "training" and any(self._is_present(n, now) for n in unanswered):
            return []
        verdicts = [self._judge(current, node, gathered, now) for node in current.seats]
        self.phase = "sealing"
        return [Seal(current.opening, gathered, verdicts)]

    def _judge(self, current: _Round, node: bytes, gathered: Sequence[Valid], now: float) -> Verdict:
        rules, result = self.head.record.settings.rounds, current.results.get(node)
        if isinstance(result, Verdict):
            return result
        if any(valid.node == node for valid in gathered):
            return _verdict(node, "gathered", f"one of {len(gathered)} in the average")
        if node not in current.commitments and not self._is_present(node, now):
            return _verdict(node, "absent", f"it left, or was silent for {rules.silence:g} s")
        if len(gathered) == rules.gather:
            return _verdict(node, "spare", f"the round takes {rules.gather}, and that many came sooner")
        return _verdict(node, "late", f"nothing was committed within the deadline of {rules.deadline:g} s")


def _verdict(node: bytes, outcome: Outcome, reason: str) -> Verdict:
    return Verdict(node=node, outcome=outcome, reason=reason)
