"""Strict models, and their msgpack encoding."""

import hashlib
from typing import Annotated, Self

import msgpack
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from sparseloco.errors import ProtocolError, printable

MAX_DOCUMENT_BYTES = 16 << 20


def _require_printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it holds control characters")
    return text


Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Seconds = Annotated[float, Field(ge=0)]
Digest = Annotated[bytes, Field(min_length=32, max_length=32)]  # SHA-256
PublicKey = Annotated[bytes, Field(min_length=32, max_length=32)]  # Ed25519
Nonce = Annotated[bytes, Field(min_length=8, max_length=16)]
Fingerprint = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
Name = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_require_printable)]
Reason = Annotated[str, Field(max_length=400), AfterValidator(_require_printable)]


class Model(BaseModel):
    model_config = ConfigDict(
        strict=True, frozen=True, extra="forbid", allow_inf_nan=False, ser_json_bytes="hex", val_json_bytes="hex"
    )

    def pack(self) -> bytes:
        return bytes(msgpack.packb(self.model_dump()))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(decode(data, cls.__name__))
        except ValidationError as error:
            unknown = any(problem["type"] in ("extra_forbidden", "literal_error") for problem in error.errors())
            advice = "; if a newer version wrote it, upgrade sparseloco" if unknown else ""
            raise ProtocolError(f"malformed {cls.__name__}: {first_problem(error)}{advice}") from None


class Message(Model):
    """Something that is not stored. Unknown fields are ignored, so that versions can be mixed in a run."""

    model_config = ConfigDict(extra="ignore")


class Blob(Model):
    """What identifies a stored object's bytes."""

    size: Count
    sha256: Digest

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(size=len(data), sha256=sha256(data))


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def decode(data: bytes, what: str) -> object:
    if len(data) > MAX_DOCUMENT_BYTES:
        raise ProtocolError(f"oversized {what}: the limit is {MAX_DOCUMENT_BYTES} bytes")
    try:
        return msgpack.unpackb(data, use_list=False, max_ext_len=0)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError(f"malformed {what}: it is not msgpack") from None


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(str(part) for part in problem["loc"])
    message = "unknown name" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
    return printable(f"{place}: {message}" if place else message, 300)
