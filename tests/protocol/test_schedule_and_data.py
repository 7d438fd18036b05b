import random

import pytest

from sparseloco.protocol.data_ledger import DataLedger, count_samples
from sparseloco.protocol.settings import Inner, Rounds, Settings


def test_the_rate_warms_up_then_falls_along_a_cosine_to_its_floor():
    settings = Settings(rounds=Rounds(total=7), inner=Inner(steps=3, lr=2.0, warmup_steps=4, final_lr_ratio=0.1))
    rates = [settings.learning_rate(step) for step in range(21)]
    assert rates[:5] == [0.5, 1.0, 1.5, 2.0, 2.0]
    assert (rates[12], rates[20]) == pytest.approx((1.1, 0.2))
    assert rates[4:] == sorted(rates[4:], reverse=True)


@pytest.mark.parametrize("seed", range(5))
def test_every_sample_counts_once_or_is_waiting_to_be_given_out_again(seed):
    chance, ledger, counted = random.Random(seed), DataLedger(), []
    for _ in range(60):
        seats = []
        for _ in range(chance.randint(1, 5)):
            size = chance.randint(1, 9)
            ranges, ledger = ledger.take(size)
            assert count_samples(ranges) == size
            seats.append(ranges)
        for ranges in seats:
            if chance.random() < 0.4:
                ledger = ledger.give_back(ranges)
            else:
                counted += ranges
        samples = [sample for span in (*counted, *ledger.returned) for sample in range(span.start, span.stop)]
        assert sorted(samples) == list(range(ledger.cursor))


def test_returned_samples_go_out_before_fresh_ones():
    first, ledger = DataLedger().take(5)
    _, ledger = ledger.take(5)
    ranges, _ = ledger.give_back(first).take(7)
    assert [(span.start, span.stop) for span in ranges] == [(0, 5), (10, 12)]
