"""The one string that a node needs."""

import base64
import zlib
from typing import Annotated, Self

from pydantic import Field

from sparseloco.errors import InputError, ProtocolError
from sparseloco.protocol.signing import SEED_BYTES
from sparseloco.protocol.wire import Message, PublicKey

PREFIX = "sparseloco1-"
_MAX_CHARACTERS = 4096

Url = Annotated[str, Field(pattern=r"^https?://[^\s/?#]+(/[^\s?#]*)?$", max_length=1024)]


class Invite(Message):
    url: Url
    coordinator: PublicKey
    # The seed of a signing key. It never travels or rests in the store; only its public half does.
    secret: Annotated[bytes, Field(min_length=SEED_BYTES, max_length=SEED_BYTES, repr=False)]

    def text(self) -> str:
        body = self.pack()
        return PREFIX + base64.b32encode(body + _checksum(body)).decode().rstrip("=").lower()

    @classmethod
    def parse(cls, text: str) -> Self:
        compact = _compact(text)
        if not compact.startswith(PREFIX):
            raise InputError(f"this is not an invite: one starts with {PREFIX!r} and comes from `sparseloco invite`")
        letters = compact.removeprefix(PREFIX).upper()
        try:
            raw = base64.b32decode(letters + "=" * (-len(letters) % 8))
            if raw[-4:] == _checksum(raw[:-4]):
                return cls.unpack(raw[:-4])
        except (ValueError, ProtocolError):
            pass
        raise InputError("the invite is damaged or cut short; copy all of it again")


def looks_like_invite(text: str) -> bool:
    return _compact(text).startswith(PREFIX)


def _compact(text: str) -> str:
    # Mail and chat programs wrap lines and add quotes.
    return "".join(text[:_MAX_CHARACTERS].split()).strip("\"'`<>.\u2018\u2019\u201c\u201d\ufeff").lower()


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
