"""Train one language model together over ordinary internet links."""

from typing import TYPE_CHECKING

from sparseloco.errors import PayloadError, SparseLocoError, UpdateError

if TYPE_CHECKING:
    from sparseloco.algorithm.outer_step import OuterStep

__all__ = ["OuterStep", "PayloadError", "SparseLocoError", "UpdateError"]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, and most commands never need it.
    if name == "OuterStep":
        from sparseloco.algorithm.outer_step import OuterStep

        return OuterStep
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
