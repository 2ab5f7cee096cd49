"""Decides which configurations are worth timing. The cost model must earn that say anew in each search.

The most promising are timed first, with a few from further down as a test. Their times show how far the model errs for
this kernel on this device, and the search goes on until no other could win even if the model had erred as much again.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Mapping

from tilelang_core.runtime.tuning.estimates import Estimate, Forecast

ALWAYS_TIMED = 8
"""A list of no more than these is simply timed."""
_SAMPLES = (0.25, 0.5)
"""How far down the ranking those stand that test the model."""
_LEAST_MARGIN = 1.15
_BELIEVED_WITHIN = 2
"""If the best time is further than this factor from its estimate, the model has missed what matters."""


def next_trials(forecasts: Mapping[str, Forecast], latencies: Mapping[str, float | None]) -> list[str]:
    """Those to try now. `latencies` has all that were tried, with `None` for those that failed."""
    # Of those that become one kernel, one that has not failed stands for all.
    distinct: dict[Hashable, str] = {}
    for key in sorted(forecasts, key=lambda key: key not in latencies):
        if latencies.get(key, 0) is not None:
            distinct.setdefault(forecasts[key].kernel or key, key)
    return _among({key: each.estimate for key, each in forecasts.items() if key in distinct.values()}, latencies)


def _among(estimates: Mapping[str, Estimate], latencies: Mapping[str, float | None]) -> list[str]:
    untried = [key for key in estimates if key not in latencies]
    # The compiler gives things up to make a kernel fit, so it has the last word on those that seem too large.
    unfit = [key for key in untried if math.isinf(estimates[key].latency)]
    ranked = [key for key, each in estimates.items() if math.isfinite(each.latency)]
    if any(estimates[key].doubt or not estimates[key].latency for key in ranked):
        return untried
    ranked.sort(key=lambda key: estimates[key].latency)
    if len(ranked) <= ALWAYS_TIMED:
        return untried

    leaders = ALWAYS_TIMED - len(_SAMPLES)
    # The model cannot tell apart those that tie, so they stay together.
    first = [key for key in ranked if estimates[key].latency <= estimates[ranked[leaders - 1]].latency]
    rest = ranked[len(first) :]
    first += [rest[int(place * len(rest))] for place in _SAMPLES if rest]
    if wanted := [key for key in dict.fromkeys([*first, *unfit]) if key not in latencies]:
        return wanted

    times = {key: latency for key in ranked if (latency := latencies.get(key))}
    ratios = {key: latency / estimates[key].latency for key, latency in times.items()}
    winner = min(times, key=times.__getitem__, default=None)
    if winner is None or not 1 / _BELIEVED_WITHIN <= ratios[winner] <= _BELIEVED_WITHIN:
        return untried
    luckiest = min(ratios.values())
    margin = max(_LEAST_MARGIN, statistics.median(ratios.values()) / luckiest)
    return [key for key in untried if estimates[key].latency * luckiest / margin < times[winner]]
