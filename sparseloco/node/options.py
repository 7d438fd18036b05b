"""What a node is started with, and what it ends with."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["auto", "bf16", "fp32"]


@dataclass(frozen=True)
class Hardware:
    device: str = "auto"
    precision: Precision = "auto"
    micro_batch: int | None = None  # samples in one forward pass


@dataclass(frozen=True)
class Result:
    round: int
    fingerprint: str  # as this node computed it
