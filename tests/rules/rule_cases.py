"""The rules under test, and for each a plain-Python model that shares no code with it.

A model is a generator over amax values (inf or NaN for an overflow) that yields the scale
after each step and whether that step aborted.
"""

import dataclasses
import math
import re
import sys
import types
from pathlib import Path

import numpy as np

from tf_lossscale import rules

TINY, HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def _documented_rule():
    """The user's own rule, exactly as the manual shows it."""
    page = (Path(__file__).parents[2] / "docs/reference/rules.md").read_text(encoding="utf-8")
    (block,) = [b for b in re.findall(r"```python\n(.*?)```", page, re.S) if "class Halving" in b]
    module = sys.modules["documented_rule"] = types.ModuleType("documented_rule")
    # Without the decorator's line, so that the manual's own test may register the name too.
    exec(block.replace('@tfls.register_rule("halving")\n', ""), vars(module))
    return rules.register_rule("documented_halving")(module.Halving)


Halving = _documented_rule()


def _times(scale, factor):
    with np.errstate(over="ignore", under="ignore"):
        return float(np.float32(scale) * np.float32(factor))


def _up(rule, scale):
    grown = min(_times(scale, rule.growth_factor), rule.max_scale or math.inf)
    return scale if math.isinf(grown) else grown


def _down(rule, scale):
    return max(_times(scale, rule.backoff_factor), rule.min_scale or TINY)


def _clamp(rule, scale):
    return min(max(scale, rule.min_scale or TINY), rule.max_scale or HUGE)


def _fixed(rule, amaxes):
    for _ in amaxes:
        yield getattr(rule, "scale", 1.0), False


def _backoff(rule, amaxes):
    scale, clean, credits = rule.initial_scale, 0, rule.hysteresis
    for amax in amaxes:
        if math.isfinite(amax):
            clean += 1
            if rule.consecutive_hysteresis:
                credits = rule.hysteresis
            if clean == rule.growth_interval:
                scale, clean, credits = _up(rule, scale), 0, rule.hysteresis
        else:
            clean, credits = 0, credits - 1
            if credits <= 0:
                scale = _down(rule, scale)
        yield scale, False


def _step_counting(rule, amaxes):
    scale, run = rule.initial_scale, []
    for amax in amaxes:
        good = math.isfinite(amax)
        run = [*run, good] if good in run else [good]
        if len(run) == (rule.growth_interval if good else rule.backoff_interval):
            scale, run = (_up if good else _down)(rule, scale), []
        yield scale, False


def _tolerance(rule, amaxes):
    scale, last_overflow, last_rescale, count = rule.initial_scale, -1, -1, 0
    for t, amax in enumerate(amaxes):
        earlier, aborted = scale, False
        if math.isfinite(amax):
            if (t - last_overflow) % rule.growth_interval == 0:
                scale, last_rescale = _up(rule, scale), t
        else:
            last_overflow, count = t, count + 1
            if count / (t - last_rescale) >= rule.tolerance:
                scale, last_rescale, count = _down(rule, scale), t, 0
            if scale <= rule.abort_scale:
                scale, aborted = earlier, True
        yield scale, aborted


def _log_max(rule, amaxes):
    """Keeps every sample and weighs them afresh, where the rule keeps running averages."""
    scale, samples, halved, clean = rule.initial_scale, [], math.inf, 0

    def average(values, beta):
        return np.average(values, weights=beta ** np.arange(len(values))[::-1])

    for amax in amaxes:
        if math.isfinite(amax):
            clean += 1
            samples += [math.log2(amax)] if amax else []
        elif rule.legacy_overflow:
            samples.append(2**rule.log_max)
        else:
            scale = halved = _clamp(rule, scale / 2)
            clean = 0
            yield scale, False
            continue
        if samples:
            x = np.array(samples)
            sigma = math.sqrt(average((x - average(x, rule.beta2)) ** 2, rule.beta2))
            target = 16 if rule.legacy_overflow else rule.log_max
            wanted = 2 ** (target - average(x, rule.beta1) - rule.overflow_std_dev * sigma)
            scale = _clamp(rule, min(wanted, halved * 2 ** (clean / 1000)))
        yield scale, False


def _adaptive(rule, amaxes):
    scale, peak, depths, drops, climbing = rule.initial_scale, None, [], [], True
    headroom = base = 0.75
    for amax in amaxes:
        if not math.isfinite(amax):
            drops.append(2 ** min(len(drops) + 1 + climbing, 4))
            scale = _clamp(rule, scale / 2 ** drops[-1])
            yield scale, False
            continue
        x = math.log2(amax) if amax else None
        depths = [*depths, peak - x] if None not in (x, peak) and peak - x > 2 else []
        if x is not None and (peak is None or x > peak):
            peak = x if peak is None or drops else (3 * peak + x) / 4
        elif x is not None:
            peak = max(x, peak - math.prod(1 + depth / 32 for depth in depths) / 512)
        if peak is None:
            wanted = max(scale, min(4 * scale, 2.0**32))
        else:
            if drops:
                lone = drops == [2]
                needed = 16 - peak - (math.log2(scale) + drops[-1] - 2)
                most = min(headroom + 0.5, base + 4) if lone else headroom + 4
                gain = max(0, min(needed, most, max(15, 15 - peak)) - headroom)
                headroom, base = headroom + gain, base + (0 if lone else gain)
            elif x is not None:
                headroom = max(0.75, headroom - 1 / 8192)
                base = min(base, headroom)
            wanted = 2.0 ** math.floor(16 - peak - headroom + 1e-6)
            if not drops and wanted > 2 * scale:
                wanted = max(wanted / 16, 2 * scale)
        climbing = (climbing or bool(drops)) and _clamp(rule, wanted) > scale
        scale, drops = _clamp(rule, wanted), []
        yield scale, False


def _halving(rule, amaxes):
    scale = rule.initial_scale
    for amax in amaxes:
        if not math.isfinite(amax):
            scale = max(scale / 2, 1.0)
        yield scale, False


MODELS = {
    rules.Identity: _fixed,
    rules.Static: _fixed,
    rules.Backoff: _backoff,
    rules.StepCounting: _step_counting,
    rules.Tolerance: _tolerance,
    rules.LogMax: _log_max,
    rules.Adaptive: _adaptive,
    Halving: _halving,
}

_MOVED = dict(initial_scale=96.0, growth_interval=3, growth_factor=3.0, backoff_factor=0.25)
_BOUNDS = dict(min_scale=0.5, max_scale=4096.0)

OFF_DEFAULT = {
    "identity": rules.Identity(),
    "static": rules.Static(scale=96.0),
    "backoff": rules.Backoff(**_MOVED, **_BOUNDS, hysteresis=2, consecutive_hysteresis=True),
    "step_counting": rules.StepCounting(**_MOVED, **_BOUNDS, backoff_interval=3),
    "tolerance": rules.Tolerance(**_MOVED, **_BOUNDS, tolerance=0.25, abort_scale=2.0),
    "log_max": rules.LogMax(
        initial_scale=96.0,
        **_BOUNDS,
        log_max=2.5,
        beta1=0.8,
        beta2=0.9,
        overflow_std_dev=2.0,
        legacy_overflow=True,
    ),
    "adaptive": rules.Adaptive(initial_scale=64.0, min_scale=0.5, max_scale=2.0**20),
    "documented": Halving(initial_scale=2.0**40),
}
"""One rule of each class, with every setting off its default."""

CASES = {
    **OFF_DEFAULT,
    "backoff_plain": rules.Backoff(growth_interval=2),
    "backoff_credits": rules.Backoff(growth_interval=4, hysteresis=3),
    "backoff_at_the_top": rules.Backoff(initial_scale=2.0**126, growth_interval=1),
    "step_counting_paddle": rules.StepCounting(growth_interval=5),
    "tolerance_zero": rules.Tolerance(initial_scale=1.0, growth_interval=6),
    "log_max_mended": dataclasses.replace(
        OFF_DEFAULT["log_max"], log_max=15.0, max_scale=None, legacy_overflow=False
    ),
    "log_max_legacy": rules.LogMax(legacy_overflow=True),
    "adaptive_default": rules.Adaptive(),
}


def random_amaxes(seed, steps):
    """Clean, inf, NaN and all-zero steps, in calm and stormy stretches."""
    rng = np.random.default_rng(seed)
    storms = np.repeat(rng.choice([0.0, 0.1, 0.3, 0.8], steps // 12 + 1), 12)[:steps]
    amaxes = np.exp2(np.cumsum(rng.normal(0, 0.7, steps)) + rng.normal(-3, 2, steps))
    amaxes[rng.random(steps) < 0.1] = 0
    amaxes[: seed % 3] = 0
    bad = rng.random(steps) < storms
    amaxes[bad] = rng.choice([np.inf, np.nan], bad.sum())
    return amaxes.astype(np.float32)
