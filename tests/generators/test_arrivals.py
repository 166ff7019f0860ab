import numpy as np
import pytest
from scipy import stats

import mrc
from tests.generators.made import recipe, rows

HOUR = 3600


def starts(duration, seed=0, **arrivals):
    return mrc.synth(recipe(duration, arrivals=arrivals), seed=seed).numbers("time_s", float)


def rate_between(time_s, start_s, end_s):
    return np.count_nonzero((time_s >= start_s) & (time_s < end_s)) / (end_s - start_s)


@pytest.mark.parametrize("rate", [0.5, 12])
def test_plain_arrivals_are_poisson_at_the_rate(rate):
    gaps_s = np.diff(starts("3h", rate=rate))
    assert stats.kstest(gaps_s, stats.expon(scale=1 / rate).cdf).pvalue > 0.001
    assert abs(stats.pearsonr(gaps_s[1:], gaps_s[:-1]).statistic) < 4 / np.sqrt(len(gaps_s))


@pytest.mark.parametrize("cv", [0.3, 3])
def test_cv_is_that_of_the_gaps_and_keeps_the_rate(cv):
    gaps_s = np.diff(starts("4h", rate=10, cv=cv))
    assert stats.variation(gaps_s) == pytest.approx(cv, rel=0.05)
    assert gaps_s.mean() == pytest.approx(0.1, rel=0.03)


def test_on_and_off_spells_have_their_lengths_and_keep_the_mean_rate():
    time_s = starts("20h", rate=3, on_off={"on": "20s", "off": "60s"})
    gaps_s = np.diff(time_s)
    # Busy gaps average 1/12 s, so those above 2 s are silences. An exponential stay forgets its first 2 s.
    silences_s = gaps_s[gaps_s > 2] - 2
    assert stats.kstest(silences_s, stats.expon(scale=60).cdf).pvalue > 0.001
    assert gaps_s[gaps_s <= 2].sum() / len(silences_s) == pytest.approx(20, rel=0.12)
    assert len(time_s) / (20 * HOUR) == pytest.approx(3, rel=0.1)


def test_conversations_under_way_sit_out_the_silences():
    made = rows("4h", arrivals={"rate": 3, "on_off": {"on": "5m", "off": "10m"}}, turns=4, think="2m")
    time_s, opening_s = made["time_s"].to_numpy(), made.filter(turn=0)["time_s"].to_numpy()
    since_an_opening_s = time_s - opening_s[np.searchsorted(opening_s, time_s, "right") - 1]
    assert np.diff(time_s).max() > 600
    assert np.mean(since_an_opening_s > 2) < 0.001


def test_markov_states_give_the_dispersion_that_theory_predicts():
    states = [{"level": 1, "stay": "30s"}, {"level": 7, "stay": "10s"}]
    counts = np.bincount((starts("2d", rate=1, states=states) // 100).astype(int))
    low, high, high_share, switching = 0.4, 2.8, 0.25, 1 / 30 + 1 / 10
    rate_variance = high_share * (1 - high_share) * (high - low) ** 2
    dispersion = 1 + 2 * rate_variance / switching * (1 - (1 - np.exp(-100 * switching)) / (100 * switching))
    assert counts.mean() == pytest.approx(100, rel=0.04)
    assert counts.var() / counts.mean() == pytest.approx(dispersion, rel=0.12)


def test_the_daily_cycle_has_its_swing_and_peak():
    time_s = starts("20d", rate=0.05, daily={"swing": 0.6, "peak": "15h"})
    first_harmonic = np.exp(2j * np.pi * time_s / (24 * HOUR)).mean()
    assert 2 * abs(first_harmonic) == pytest.approx(0.6, abs=0.02)
    assert np.angle(first_harmonic) % (2 * np.pi) / (2 * np.pi) * 24 == pytest.approx(15, abs=0.15)
    assert len(time_s) == pytest.approx(0.05 * 20 * 24 * HOUR, rel=0.015)


@pytest.mark.parametrize(
    ("step", "edges_s"), [("10m", [0, 600, 1200, 1800]), (["5m", "20m", "5m"], [0, 300, 1500, 1800])]
)
def test_a_profile_repeats_around_the_mean_rate(step, edges_s):
    time_s = starts("5h", rate=2, profile={"step": step, "levels": [1, 0, 3]})
    counts = np.histogram(time_s % 1800, edges_s)[0]
    assert counts == pytest.approx(np.array([0.25, 0, 0.75]) * 2 * 5 * HOUR, rel=0.04)


def test_a_flash_crowd_rises_and_fades():
    time_s = starts("2h", rate=10, crowds=[{"at": "30m", "times": 11, "rise": "100s", "fade": "5m"}])
    assert rate_between(time_s, 0, 1800) == pytest.approx(10, rel=0.04)
    assert rate_between(time_s, 1800, 1900) == pytest.approx(60, rel=0.05)
    assert rate_between(time_s, 1900, 2200) == pytest.approx(10 + 100 * (1 - 1 / np.e), rel=0.03)
    assert rate_between(time_s, 5400, 7200) == pytest.approx(10, rel=0.04)


def test_a_flood_keeps_to_its_window():
    time_s = starts("2h", rate=5, start="30m", end="40m", lead_in="1h")
    assert len(time_s) == pytest.approx(3000, rel=0.06)
    assert time_s.min() >= 1800 and time_s.max() < 2400


def test_cohorts_start_together_beside_the_rate():
    time_s = starts("150m", rate=0.1, cohort={"size": 40, "every": "1h"})
    instants_s, counts = np.unique(time_s, return_counts=True)
    assert dict(zip(instants_s[counts > 1], counts[counts > 1], strict=True)) == {0: 40, HOUR: 40, 2 * HOUR: 40}
    assert np.count_nonzero(counts == 1) == pytest.approx(900, rel=0.12)


def test_a_lead_in_starts_the_trace_at_its_steady_rate():
    cold, warm = (rows("20m", arrivals={"rate": 2, "lead_in": lead_in}, turns=10, think="1m") for lead_in in (0, "1h"))
    assert rate_between(cold["time_s"].to_numpy(), 0, 60) == pytest.approx(2, rel=0.3)
    assert rate_between(warm["time_s"].to_numpy(), 0, 60) == pytest.approx(20, rel=0.1)
    assert warm["time_s"].min() >= 0
