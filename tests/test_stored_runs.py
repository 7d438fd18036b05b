"""Runs that a release stored. They are never made again: every later version must open them as they are."""

import asyncio
import shutil
from pathlib import Path

from transformers import AutoModelForCausalLM

from sparseloco.cli.replay import export_run, verify_run
from sparseloco.protocol.invites import Invite
from sparseloco.protocol.signing import Identity
from sparseloco.replica.replica import weights_over
from sparseloco.training.models import trainable

STORED = Path(__file__).with_name("stored")


async def test_a_run_of_format_1_verifies_exports_and_carries_on(network, tmp_path):
    # It has a clipped round, an empty one, checkpoints, and a last round that is open.
    network.path = shutil.copytree(STORED / "format-1", tmp_path / "run")
    assert (await verify_run(str(network.path))).fingerprint == "0ed1f8b23532a555"
    await export_run(str(network.path), tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert weights_over(trainable(exported)).fingerprint() == "0ed1f8b23532a555"

    await network.start_coordinator()
    invite = Invite.parse((network.path / "invite").read_text())
    network.invite = invite.model_copy(update={"url": f"http://{network.address}"})
    (tmp_path / "first").mkdir()
    (tmp_path / "first/node.key").write_text("01" * 32)
    second = await network.puppet("second", Identity(b"\x02" * 32))
    result, _ = await asyncio.gather(network.node("first"), second.contribute())
    assert (result.round, result.fingerprint) == (5, await network.verify())
    assert len((await network.records())[-1].contributions) == 2
