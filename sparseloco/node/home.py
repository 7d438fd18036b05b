"""A node's folder: its key, which is its identity, and its spool."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparseloco.errors import InputError
from sparseloco.files import try_lock
from sparseloco.protocol.signing import short_id


@contextmanager
def claim_home(chosen: Path | None, coordinator: bytes) -> Iterator[Path]:
    """The chosen folder, or else the first of this user's folders for the run that no node is using."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    numbered = (state / "sparseloco" / short_id(coordinator) / f"node-{number}" for number in itertools.count(1))
    for folder in [chosen] if chosen else numbered:
        if lock := try_lock(folder):
            try:
                yield folder
            finally:
                lock.release()
            return
    raise InputError(f"another sparseloco process is using {chosen}; give each node its own --dir")
