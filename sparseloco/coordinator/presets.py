"""Starting points for run.toml."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    tokenizer: str
    tables: dict[str, dict[str, Any]]  # what differs from the defaults


def _llama(width: int, feed_forward: int, layers: int, heads: int, positions: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": feed_forward,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
        "tie_word_embeddings": False,
    }


PRESETS = {
    # Learns within a minute on a laptop's CPU.
    "tiny": Preset(
        "bytes",
        {
            "data": {"sequence_length": 128},
            "model": _llama(128, 384, 3, 4, 128),
            "rounds": {"total": 24, "deadline": 120, "checkpoint_every": 10, "evaluate_every": 3},
            "inner": {"steps": 8, "batch_size": 8, "lr": 3e-3, "warmup_steps": 16},
            "outer": {"top_k": 128},
        },
    ),
    # arXiv 2508.15706: eight nodes, and about twenty tokens for each parameter.
    "paper-512m": Preset(
        "bpe-32000",
        {
            "data": {"sequence_length": 2048},
            "model": _llama(1536, 5440, 12, 12, 2048) | {"vocab_size": 32000},
            "rounds": {"total": 163, "gather": 8, "deadline": 3600, "evaluate_samples": 16},
            "outer": {"quantizer": "sigma", "clip": False},
        },
    ),
}
