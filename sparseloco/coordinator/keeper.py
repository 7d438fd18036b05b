"""The coordinator's weights: sealing a round, then applying, checkpointing and evaluating it."""

import logging
import math

from torch import Tensor
from transformers import PreTrainedModel

from sparseloco.coordinator.events import Seal
from sparseloco.coordinator.status import newest_evaluation
from sparseloco.protocol.accounts import close_round
from sparseloco.protocol.messages import Catalog
from sparseloco.protocol.records import Checkpoint, Evaluation, Sealed
from sparseloco.protocol.signing import Identity
from sparseloco.protocol.wire import sha256
from sparseloco.replica.checkpoints import write_shards
from sparseloco.replica.replica import Replica
from sparseloco.storage import keys
from sparseloco.storage.source import PatientStore
from sparseloco.tasks import compute
from sparseloco.training.trainer import mean_loss

log = logging.getLogger(__name__)


class Keeper:
    """Call one method at a time: each needs the weights to itself. They are `model`'s parameters."""

    def __init__(
        self,
        replica: Replica,
        model: PreTrainedModel,
        held_out: Tensor,
        store: PatientStore,
        identity: Identity,
        catalog: Catalog,
    ) -> None:
        self.replica = replica
        self.checkpoints = list(catalog.checkpoints)
        self.evaluations = list(catalog.evaluations)
        self.evaluation: Evaluation | None = None  # the newest
        self._model = model
        self._held_out = held_out
        self._store = store
        self._identity = identity

    async def resume(self) -> None:
        """Do whatever a stop left undone for the newest record."""
        self.evaluation = await newest_evaluation(self.replica.run, self.evaluations)
        await self._look_after()

    async def seal(self, decision: Seal) -> Sealed:
        """Write the round's record, which is its commit point. The weights do not move yet."""
        draft = close_round(self.replica.head, decision.opening, decision.gathered, decision.verdicts)
        record = draft.model_copy(update={"fingerprint": await self.replica.preview(draft.contributions)})
        envelope = self._identity.sign(record)
        await self._store.create(keys.record(record.sequence), envelope)
        return Sealed(record, sha256(envelope))

    async def apply(self, sealed: Sealed) -> None:
        await self.replica.apply(sealed)
        await self._look_after()

    async def _look_after(self) -> None:
        record = self.replica.head.record
        rules, sequence = record.settings.rounds, record.sequence
        due = record.ends_run or record.round % rules.checkpoint_every == 0
        if due and sequence > max(self.checkpoints, default=0):
            await self._checkpoint(self.replica.head)
        due = record.ends_run or record.round % rules.evaluate_every == 0
        if due and sequence > max(self.evaluations, default=-1):
            await self._evaluate(self.replica.head)

    async def _checkpoint(self, sealed: Sealed) -> None:
        sequence = sealed.record.sequence
        shards = await write_shards(self.replica.weights, self._store, sequence)
        manifest = self._identity.sign(Checkpoint(record=sealed.digest, shards=shards))
        await self._store.create(keys.checkpoint(sequence), manifest)
        self.checkpoints.append(sequence)

    async def _evaluate(self, sealed: Sealed) -> None:
        loss = await compute(mean_loss, self._model, self._held_out)
        evaluation = Evaluation(
            record=sealed.digest,
            round=sealed.record.round,
            fingerprint=await compute(self.replica.weights.fingerprint),
            loss=loss if math.isfinite(loss) else None,
        )
        await self._store.create(keys.evaluation(sealed.record.sequence), self._identity.sign(evaluation))
        self.evaluations.append(sealed.record.sequence)
        self.evaluation = evaluation
        log.info("Held-out loss after round %d: %.3f", evaluation.round, loss)
