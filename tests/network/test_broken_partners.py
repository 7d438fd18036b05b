"""With scoring off, one broken node of two neither holds the other back nor ruins the model."""

import pytest

from tests.support.network import Network

ROUNDS = 8
USUAL = 0.01  # about what a weight moves in one of these rounds


async def final_loss(root, scale=None):
    """Of a real node with a partner that sends noise of this size, or with none."""
    root.mkdir()
    async with Network(root) as network:
        await network.begin(rounds={"total": ROUNDS, "min_nodes": 1 if scale is None else 2})
        puppet = None if scale is None else await network.puppet()
        node = network.node("good")
        for _ in range(ROUNDS if puppet else 0):
            assert (await puppet.verdict(await puppet.contribute(scale=scale))).outcome == "gathered"
        assert (await node).fingerprint == await network.verify()
        return (await network.status()).loss


@pytest.mark.parametrize(("scale", "most"), [(USUAL / 300, 1.02), (USUAL * 1000, 1.15)], ids=["weak", "giant"])
async def test_the_good_node_learns_about_as_it_does_alone(tmp_path, scale, most):
    alone = await final_loss(tmp_path / "alone")
    assert alone < 4  # from 5.5
    assert await final_loss(tmp_path / "both", scale) < most * alone


async def test_a_weak_node_that_was_there_first_does_not_set_the_limit_for_good(network):
    await network.begin(rounds={"total": 14, "min_nodes": 1})
    weak = await network.puppet()
    for _ in range(3):
        await weak.verdict(await weak.contribute(scale=USUAL / 300))
    work, good = await weak.work(), await network.puppet()
    joined = network.spawn(good.work())
    await network.until(lambda status: len(status.nodes) == 2)
    await weak.contribute(work, USUAL / 300)
    await joined
    for _ in range(9):
        await weak.contribute(scale=USUAL / 300)
        work = await good.contribute(scale=USUAL)
        await good.verdict(work)
    assert [part.factors for part in (await network.records())[work.sequence].contributions] == [{}, {}]
