"""What a rewritten step has to do, under `rewrite` and under the registered pass alike.

A case is a function of a `Run` that returns a step. The step takes a batch and a vector of gains,
and passes the loss of each model through `run.loss`, which multiplies it by that model's gain.
"""

import contextlib
import warnings

import numpy as np
import tensorflow as tf

import tf_lossscale as tfls

SCALE = 2.0**15
# At this gain every gradient underflows in plain float16, and at the next it overflows if scaled.
TINY, HUGE = 2.0**-24, 2.0**40
ENTRY_POINTS = ("rewrite", "registered")


class Run:
    """One build of a case. `held[i]` is what an overflow of model i must leave alone."""

    def __init__(self, dtype):
        self.dtype = dtype
        self.held, self.cursors, self.state = [], [], []

    def model(self, *variables):
        """Adds a model: a list of its variables, or a function that gives them once it is built."""
        self.held.append(variables)

    def variables(self, model):
        return tf.nest.flatten([one() if callable(one) else one for one in self.held[model]])

    def values(self, model):
        return [np.array(variable.numpy()) for variable in self.variables(model)]

    def flat(self):
        values = [one for model in range(len(self.held)) for one in self.values(model)]
        return np.concatenate([one.ravel() for one in values]).astype(np.float64)


def _started(case, dtype, entry_point, x):
    """A run, its step and its scaler, traced but not yet called."""
    run = Run(dtype)
    step, scaler = case(run), tfls.LossScaler(SCALE)
    function = tfls.rewrite(step, scaler) if entry_point == "rewrite" else tf.function(step)
    registered = entry_point == "registered"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These backward ops run at their true size")
        with tfls.enable_graph_rewrite(scaler) if registered else contextlib.nullcontext():
            concrete = function.get_concrete_function(x, tf.ones([len(run.held)]))
    run.plan = getattr(function, "plan", None)
    run.keep_alive = function
    return run, lambda gains: concrete(x, tf.constant(gains, tf.float32)), scaler


def _movement(run, step, gain):
    start = run.flat()
    step([gain] * len(run.held))
    return run.flat() - start


def distance(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


def check(case, x, entry_points=ENTRY_POINTS, *, halves=True, tolerance=0.05):
    """Asserts the three promises. `halves=False` is for a case that cannot run in float16."""
    plain, plain_step, _ = _started(case, tf.float32, None, x)
    exact = [_movement(plain, plain_step, TINY) for _ in range(2)]
    assert np.linalg.norm(exact[0]) > 0, "the case trains nothing"
    for entry_point in entry_points:
        run, step, scaler = _started(case, tf.float32, entry_point, x)
        for expected in exact:
            assert distance(_movement(run, step, TINY), expected) < 1e-4, (entry_point, run.plan)
        assert (scaler.report().steps, scaler.report().skipped_steps) == (2, 0), entry_point
        if halves:
            run, step, scaler = _started(case, tf.float16, entry_point, x)
            moved = _movement(run, step, TINY)
            assert distance(moved, exact[0]) < tolerance, (entry_point, run.plan)
        for model in range(len(run.held)):
            _check_overflow(run, step, scaler, model, HUGE if halves else np.inf)


def _check_overflow(run, step, scaler, model, gain):
    models = range(len(run.held))

    def moved_by(gains):
        before = [[one.tobytes() for one in run.values(at)] for at in models]
        cursors = [int(cursor) for cursor in run.cursors]
        step(gains)
        assert [int(cursor) - 1 for cursor in run.cursors] == cursors, run.plan
        assert np.isfinite(run.flat()).all()
        assert all(np.isfinite(variable.numpy()).all() for variable in run.state)
        return [[one.tobytes() for one in run.values(at)] != before[at] for at in models]

    skipped = scaler.report().skipped_steps
    moved = moved_by([gain if at == model else TINY for at in models])
    assert moved == [at != model for at in models], run.plan
    assert all(moved_by([TINY for _ in models])), run.plan
    assert scaler.report().skipped_steps == skipped + 1
