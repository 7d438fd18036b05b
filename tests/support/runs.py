"""Run folders with a model small enough to train in an instant."""

import random

from sparseloco.coordinator.setup.config import read_config, render_config
from sparseloco.coordinator.setup.initialize import initialize

_WORDS = ["the", "node", "round", "store", "ledger", "seals", "gathers", "trains", "a", "payload", "and", "checks"]

SMALL = {
    "data": {"sequence_length": 16},
    "model": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
    "rounds": {
        "total": 3,
        "deadline": 120,
        "batch_cap": 1,
        "keep_everything": True,
        "checkpoint_every": 2,
        "evaluate_every": 1,
        "evaluate_samples": 16,
    },
    "scoring": {"enabled": False},
    "inner": {"steps": 2, "batch_size": 4, "lr": 0.01, "warmup_steps": 3},
    "outer": {"top_k": 128, "error_decay": 0.95},  # as in a long run, whatever a test's length
}


def write_text(path, words=4000):
    path.write_text(" ".join(random.Random(0).choices(_WORDS, k=words)))
    return path


def make_run(parent, architecture=None, **changes):
    tables = {name: SMALL.get(name, {}) | changes.get(name, {}) for name in SMALL | changes}
    initialize(parent / "run", [write_text(parent / "text.txt")], "tiny", changes=tables)
    if architecture:
        path = parent / "run/run.toml"
        path.write_text(render_config(read_config(path).model_copy(update={"model": architecture})), "utf-8")
    return parent / "run"
