"""This release's number, and the refusal of what a later one wrote. docs/compatibility.md has the rules."""

from sparseloco.errors import VersionError

VERSION = "0.2.0"


def too_new(what: str, found: int, newest: int) -> str:
    return f"{what} has format {found}, and sparseloco {VERSION} reads up to {newest}; upgrade sparseloco"


def require_readable(what: str, found: object, newest: int) -> None:
    """Call it before any other check, since a later format may differ in every other way."""
    if isinstance(found, int) and found > newest:
        raise VersionError(too_new(what, found, newest))
