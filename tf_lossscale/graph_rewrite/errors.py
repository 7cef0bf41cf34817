"""The graph rewrite's refusal."""

from __future__ import annotations

import tensorflow as tf

from tf_lossscale.graph_rewrite.view.origins import origin_of

_WAY_OUT = (
    "The graph was left as it was. To scale this step by hand, use "
    "`tfls.LossScaler.gradient` and `.apply`."
)


class RewriteError(ValueError):
    """The rewrite cannot make this step safe."""

    # Without this, AutoGraph turns the error into a StagingError on its way out of a function.
    ag_pass_through = True


def refusal(op: tf.Operation | None, reason: str) -> RewriteError:
    """An error that names the op, the user's line that made it, the reason and the way out."""
    origin = None if op is None else origin_of(op)
    if origin is None:
        with tf.Graph().as_default():  # An op made now leads to the line that is running.
            origin = origin_of(tf.no_op())
    where = ("" if op is None else f" at op {op.name!r}") + (f" ({origin})" if origin else "")
    return RewriteError(f"Cannot add loss scaling{where}: {reason} {_WAY_OUT}")


def unsafe_plan(op: tf.Operation, fault: str) -> RewriteError:
    """The checker's refusal."""
    return refusal(op, f"the plan failed its check, as {fault}. Please report this step.")
