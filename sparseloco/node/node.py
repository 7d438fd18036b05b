"""A node's main loop."""

import logging

from sparseloco.client.participant import Participant
from sparseloco.errors import UpdateError
from sparseloco.node.metrics import NodeMetrics
from sparseloco.protocol.messages import Work
from sparseloco.tasks import compute
from sparseloco.training.samples import Samples
from sparseloco.training.trainer import Trainer

log = logging.getLogger(__name__)

_UNUSABLE_ROUNDS = 3  # in a row, after which more training would only waste power


class Node:
    def __init__(self, participant: Participant, trainer: Trainer, samples: Samples, metrics: NodeMetrics) -> None:
        self._participant = participant
        self._trainer = trainer
        self._samples = samples
        self._metrics = metrics
        self._unusable_rounds = 0

    async def run(self) -> None:
        participant, timing = self._participant, self._metrics.timing
        while True:
            with timing("gather"):
                await participant.catch_up()
            if participant.record.ends_run:
                return
            with timing("wait"):
                work = await participant.next_work()
            if work:
                await participant.unless_sealed(work, self._contribute(work))

    async def _contribute(self, work: Work) -> None:
        participant, timing = self._participant, self._metrics.timing
        if not participant.has_payload(work):
            with timing("train"):
                await self._train(work)
            try:
                with timing("compress"):
                    await participant.compress(work, self._trainer.weights)
            except UpdateError as error:
                return await self._withdraw(work, error)
            self._unusable_rounds = 0
        with timing("upload"):
            return await participant.submit(work)

    async def _train(self, work: Work) -> None:
        record, shared = self._participant.record, self._participant.replica.weights.tensors
        rows = await self._samples.training(work.ranges)
        micro_batches = self._trainer.train(shared, rows, record.settings, record.step)
        while await compute(next, micro_batches, False):
            pass
        self._metrics.loss.set(self._trainer.loss)
        self._metrics.tokens.inc(rows[:, 1:].numel())
        log.info("Round %d: trained, with loss %.3f", record.round + 1, self._trainer.loss)

    async def _withdraw(self, work: Work, error: UpdateError) -> None:
        self._trainer.forget_moments()
        self._unusable_rounds += 1
        await self._participant.withdraw(work, str(error))
        if self._unusable_rounds >= _UNUSABLE_ROUNDS:
            raise UpdateError(f"training diverged {_UNUSABLE_ROUNDS} rounds in a row; is inner.lr too high? ({error})")
