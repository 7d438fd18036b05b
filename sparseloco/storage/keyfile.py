"""A private key on local disk: its seed in hexadecimal, readable by its owner alone."""

from pathlib import Path

from sparseloco.errors import InputError
from sparseloco.files import read_text, write_file
from sparseloco.protocol.signing import Identity


def read_key(path: Path) -> Identity:
    try:
        return Identity(bytes.fromhex(read_text(path, 1024)))
    except FileNotFoundError:
        raise InputError(f"the key {path} is missing") from None
    except ValueError:
        raise InputError(f"{path} is not a key: it should hold 64 hexadecimal digits") from None


def ensure_key(path: Path) -> Identity:
    if not path.exists():
        write_file(path, f"{Identity().seed.hex()}\n".encode(), mode=0o600)
    return read_key(path)
