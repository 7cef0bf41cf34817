"""Reading a half gradient directly, in place of its float32 copy.

Under mixed precision each weight gradient ends in a cast to float32. The kernel widens as it
reads, so given the cast's input it does the cast's work too, and the cast is pruned.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_lossscale._tf.tapes import identity_with_gradient
from tf_lossscale.gradients import stock


def source(tensor: tf.Tensor) -> tf.Tensor:
    """The half tensor that `tensor` is a plain copy of, or else `tensor`."""
    if not tf.is_symbolic_tensor(tensor) or tensor.dtype != tf.float32:
        return tensor
    cast = tensor.op
    if (
        cast.type != "Cast"
        or cast.inputs[0].dtype not in (tf.float16, tf.bfloat16)
        or cast.control_inputs
        # Capturing the half tensor from an outer graph would keep both copies alive.
        or cast.graph is not tf.compat.v1.get_default_graph()
    ):
        return tensor
    # A value fed for the copy in a Session would be ignored. This makes it an error.
    cast.graph.prevent_feeding(tensor)
    return cast.inputs[0]


def _differentiate_through(
    copies: list[tf.Tensor], unscaled: list[tf.Tensor], scale: tf.Tensor
) -> list[tf.Tensor]:
    """`unscaled`, with the gradient that it would have had if computed from `copies`.

    A tape may watch a copy and not its source, or the source and not the cast. Grappler prunes
    the edges that this adds, since no value flows along them.
    """

    count = len(unscaled)

    def gradient(*upstream: tf.Tensor | None) -> list[tf.Tensor | None]:
        return [*[None] * count, *stock.backward(upstream[:count], scale)]

    return identity_with_gradient([*unscaled, *copies], gradient)[:count]


def unscale(
    unscale_flat: Callable[..., tuple[list[tf.Tensor], tf.Tensor]],
    tensors: Sequence[tf.Tensor],
    scale: tf.Tensor,
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """`unscale_flat(tensors, scale)`, reading each tensor's source."""
    sources = [source(tensor) for tensor in tensors]
    unscaled, amaxes = unscale_flat(sources, scale)
    folded = [i for i, tensor in enumerate(tensors) if sources[i] is not tensor]
    if folded:
        copies, results = [tensors[i] for i in folded], [unscaled[i] for i in folded]
        for i, linked in zip(folded, _differentiate_through(copies, results, scale), strict=True):
            unscaled[i] = linked
    return unscaled, amaxes
