"""The decisions of the timing, on made-up times whose true ratio is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from engine.benchmark.tune.rounds import time_in_turns


class MadeUpTrial:
    def __init__(self, random, seconds, noise=0.05, compile_seconds=0.0, iterations=1000):
        self._draw = lambda: seconds * random.lognormal(0, noise)
        self.compile_seconds, self.first = compile_seconds, SimpleNamespace(iterations=iterations)
        self.is_running, self.turns = True, []

    def take_turn(self):
        self.turns.append(SimpleNamespace(seconds=self._draw()))
        return self.turns[-1].seconds


def share_of_gains(true_ratio):
    random = np.random.default_rng(0)
    pairs = [(MadeUpTrial(random, 1), MadeUpTrial(random, 1 / true_ratio)) for _ in range(400)]
    return np.mean([time_in_turns(*pair, fewest=5).is_gain for pair in pairs])


def test_noise_is_seldom_a_gain_and_a_real_gain_is_found():
    assert share_of_gains(0.9) == 0
    assert share_of_gains(1.0) < 0.08
    assert share_of_gains(1.1) > 0.9


@pytest.mark.parametrize(("iterations", "ratio"), [(100, 100 / 110), (1000, 1000 / 560)])
def test_compile_time_counts_against_the_length_of_the_run(iterations, ratio):
    random = np.random.default_rng(0)
    eager = MadeUpTrial(random, 1, 0, iterations=iterations)
    compiled = MadeUpTrial(random, 0.5, 0, compile_seconds=60, iterations=iterations)
    speedup = time_in_turns(eager, compiled, fewest=5)
    assert speedup.ratio == pytest.approx(ratio) and speedup.is_gain == (ratio > 1)


def test_a_baseline_that_was_stopped_is_compared_by_its_earlier_turns():
    random = np.random.default_rng(0)
    baseline = MadeUpTrial(random, 2, 0)
    baseline.take_turn()
    baseline.is_running = False
    assert time_in_turns(baseline, MadeUpTrial(random, 1, 0), fewest=5).ratio == pytest.approx(2)
    assert len(baseline.turns) == 1
