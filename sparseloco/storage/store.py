"""The interface that both stores implement."""

from typing import Protocol

from sparseloco.protocol.messages import Link

LINK_SECONDS = 900


class Store(Protocol):
    """Objects that are written once. Calls block; a failure that may pass raises StoreUnavailableError."""

    location: str

    def probe(self) -> bool:
        """Check that the store can be written, and return whether it refuses to overwrite a key."""

    def get(self, key: str, limit: int) -> bytes:
        """Raises MissingObjectError, or CorruptObjectError for an object of more than `limit` bytes."""

    def create(self, key: str, data: bytes) -> None:
        """Store `data` whole. Repeating this is harmless; other bytes raise ConflictError."""

    def delete(self, key: str) -> None:
        """Remove the object, if there is one."""

    def list(self, prefix: str) -> list[str]:
        """The keys under a prefix that ends in a slash, sorted."""

    def read_link(self, key: str, seconds: int = LINK_SECONDS) -> Link:
        """A URL with which anyone may GET this object for a while."""

    def write_link(self, key: str, size: int, md5: bytes, seconds: int = LINK_SECONDS) -> Link:
        """A URL with which anyone may PUT exactly these bytes, once."""
