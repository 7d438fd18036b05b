"""Ed25519 identities, and the envelope around every signed document."""

import secrets
from typing import ClassVar, Self

import msgpack
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from sparseloco.errors import ProtocolError
from sparseloco.protocol.wire import Model, decode

FORMAT = 1
SEED_BYTES = 32


class Identity:
    """A private key. Its public half is the owner's id."""

    def __init__(self, seed: bytes | None = None) -> None:
        self.seed = secrets.token_bytes(SEED_BYTES) if seed is None else seed
        self._key = Ed25519PrivateKey.from_private_bytes(self.seed)
        self.public = self._key.public_key().public_bytes_raw()

    def sign(self, document: "Document") -> bytes:
        body = document.pack()
        return bytes(msgpack.packb([FORMAT, body, self._key.sign(_signed_bytes(FORMAT, document.domain, body))]))


class Document(Model):
    """A model that travels signed. The domain keeps a signature from serving for another kind of document."""

    domain: ClassVar[str]

    @classmethod
    def open(cls, envelope: bytes, signer: bytes) -> Self:
        version, body, signature = _split(envelope, cls.domain)
        try:
            Ed25519PublicKey.from_public_bytes(signer).verify(signature, _signed_bytes(version, cls.domain, body))
        except InvalidSignature:
            raise ProtocolError(f"the {cls.domain} does not bear the signature of {short_id(signer)}") from None
        return cls.unpack(body)

    @classmethod
    def peek(cls, envelope: bytes) -> Self:
        """The document with its signature unchecked, to learn who claims to have signed it."""
        return cls.unpack(_split(envelope, cls.domain)[1])


def short_id(public_key: bytes) -> str:
    return public_key.hex()[:8]


def _signed_bytes(version: int, domain: str, body: bytes) -> bytes:
    return f"sparseloco {version} {domain}\0".encode() + body


def _split(envelope: bytes, domain: str) -> tuple[int, bytes, bytes]:
    match decode(envelope, domain):
        case (int(version), *_) if version > FORMAT:
            raise ProtocolError(
                f"the {domain} has format {version} and this program reads {FORMAT}; upgrade sparseloco"
            )
        case (int(version), bytes(body), bytes(signature)) if type(version) is int and version >= 1:
            return version, body, signature
    raise ProtocolError(f"malformed {domain}: it is not a signed envelope")
