"""A coordinator's start: everything that can fail quickly comes before torch is loaded."""

from pathlib import Path
from typing import NoReturn

from sparseloco.coordinator.run_folder import CONFIG, RunFolder
from sparseloco.errors import InputError
from sparseloco.serving import bind
from sparseloco.storage.source import PatientStore

_PROBE_SECONDS = 10.0


async def run_coordinator(path: Path, listen: str | None, device: str) -> NoReturn:
    folder = RunFolder(path)
    with folder.coordinating(), bind(listen or folder.config.server.listen) as listener:
        store = folder.open_store()
        write_once = await PatientStore(store, _PROBE_SECONDS).call(store.probe)
        if not (write_once or folder.config.store.single_coordinator):
            raise InputError(
                f"{store.location} has no create-if-absent, so two coordinators could fork the run; "
                f"if only one will ever run, set single_coordinator = true in {path / CONFIG}"
            )
        from sparseloco.coordinator.assembly import coordinate

        await coordinate(folder, store, write_once, listener, device)
