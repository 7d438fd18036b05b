"""The commands that rebuild a run's weights from its store."""

import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from sparseloco.cli.access import open_run
from sparseloco.files import new_folder
from sparseloco.protocol.records import Record
from sparseloco.protocol.wire import Blob
from sparseloco.storage import keys
from sparseloco.storage.source import fetch_blob
from sparseloco.tasks import compute, gather, uninterrupted
from sparseloco.training.task import Task

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10.0
_DOWNLOADS_AT_ONCE = 8


async def verify_run(target: str) -> Record:
    async with open_run(target) as run:
        from sparseloco.replica.audit import audit
        from sparseloco.replica.replica import Replica, blank_weights
        from sparseloco.replica.spool import Spool
        from sparseloco.training.devices import CPU

        next_line = time.monotonic() + _PROGRESS_SECONDS

        def progress(sequence: int, head: int) -> None:
            nonlocal next_line
            if time.monotonic() > next_line:
                log.info("Checked record %d of %d", sequence, head)
                next_line = time.monotonic() + _PROGRESS_SECONDS

        async def check_data(blob: Blob) -> None:
            await fetch_blob(run.source, keys.data(blob), blob)

        with TemporaryDirectory() as spool:
            replica = Replica(run, blank_weights(run.spec, CPU), Spool(Path(spool, "spool")))
            await audit(replica, progress)
        await gather(*map(check_data, Task.unpack(run.spec.task).dataset.files().values()), at_once=_DOWNLOADS_AT_ONCE)
        return replica.head.record


async def export_run(target: str, out: Path) -> Record:
    async with open_run(target) as run:
        with new_folder(out) as folder:
            from sparseloco.training.export import Trained

            trained = await Trained.load(run)
            await uninterrupted(compute(trained.save, folder))
    return trained.record
