"""`tf-lossscale demo`: float16 loses small gradients, and the rewrite brings them back.

An autoencoder learns the 8x8 patches of a photo. Its loss is a plain mean over 814,080
values, so each one's gradient is too small for float16. The rewritten run alone is also
handed one bad batch, so that there is a step to skip.
"""

import dataclasses
import math
import timeit
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import tf_lossscale as tfls
from tf_lossscale._extras import require
from tf_lossscale.cli.table import format_scale, format_table
from tf_lossscale.replay.picture import figure_for
from tf_lossscale.replay.trace import FLOAT16_OVERFLOW

_PATCH = 8
_DETAIL = np.s_[96:256, 128:368]
_PLANTED = "one batch with pixels from 0 to 255, not 0 to 1"
_CREDIT = "Detail of a photo by vultilion on Flickr, CC BY 2.0, as shipped with scikit-learn"


class _Scaling(NamedTuple):
    """What the scaler did at one step."""

    scale: float
    limit: float
    """The scale at which the weights' gradients would have overflowed; NaN on a skip."""
    skipped: bool


@dataclasses.dataclass(frozen=True)
class _Run:
    losses: list[float]
    """NaN for the planted batch, whose loss says nothing about the model."""
    scaling: list[_Scaling]
    """Empty for a run without loss scaling."""
    reconstruction: np.ndarray

    @property
    def lowest_loss(self) -> float:
        """A spike of Adam's only goes up, so this does not depend on where one happens to fall."""
        return float(np.nanmin(self.losses))


def run(*, steps: int, seed: int, output: str) -> None:
    """Trains three ways, prints a table and saves a picture."""
    figure = figure_for(output, "--output", "demo")
    require("PIL", "demo")
    photo = require("sklearn.datasets", "demo").load_sample_image("flower.jpg")
    progress_bar = require("tqdm", "demo").trange

    rows, columns = (side // _PATCH for side in photo.shape[:2])
    photo = photo[: rows * _PATCH, : columns * _PATCH].astype(np.float32) / 255
    tiles = photo.reshape(rows, _PATCH, columns, _PATCH, 3).swapaxes(1, 2)
    patches = tf.constant(tiles.reshape(rows * columns, -1))
    xla = _float16_is_slow()
    runs = {
        name: _train(patches, policy, rewritten, xla, seed, progress_bar(steps, desc=f"{name:18}"))
        for name, policy, rewritten in [
            ("float32", "float32", False),
            ("float16", "mixed_float16", False),
            ("float16, rewritten", "mixed_float16", True),
        ]
    }
    print(f"\n{_table(runs)}\n")
    if planted := _planted_step(steps):
        print(f"Planted at step {planted}, in the rewritten run only: {_PLANTED}.")
    if xla:
        print("This TensorFlow's float16 is slow, so the steps ran under XLA, on stock ops.")
    else:
        print(f"Gradients were checked by the {tfls.backend()} backend.")
    images = {
        name: result.reconstruction.reshape(tiles.shape).swapaxes(1, 2).reshape(photo.shape)
        for name, result in runs.items()
    }
    _draw(figure, runs, {"original": photo, **images})
    figure.savefig(output, dpi=80)
    print(f"Saved {output}")


def _planted_step(steps: int) -> int:
    """The bad batch's step, counted from 1; or 0 if the run is too short to have found a scale."""
    return max(steps // 10, 10) if steps > 10 else 0


def _float16_is_slow() -> bool:
    """Whether the demo would take half an hour without XLA, as on TensorFlow 2.15's CPU kernels."""

    def seconds(dtype: tf.DType) -> float:
        x = tf.ones([384, 384], dtype)
        return min(timeit.repeat(lambda: tf.matmul(x, x).numpy(), number=1, repeat=4))

    return seconds(tf.float16) > 15 * seconds(tf.float32)


def _train(
    patches: tf.Tensor, policy: str, rewritten: bool, xla: bool, seed: int, steps: Any
) -> _Run:
    keras = tf.keras
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(units, "tanh", dtype=policy) for units in (64, 32, 64)]
    # Uncentred pixels make training chaotic, so that rounding alone changes where it ends.
    centre = keras.layers.Rescaling(2.0, offset=-1.0, dtype=policy)
    pixels = keras.layers.Dense(patches.shape[1], "sigmoid", dtype=policy)
    model = keras.Sequential([centre, *hidden, pixels])
    model.build(patches.shape)
    # At a constant rate, Adam's late spikes would decide how the reconstructions look.
    rate = keras.optimizers.schedules.CosineDecay(3e-3, len(steps))
    optimizer = keras.optimizers.Adam(rate)

    @tf.function(jit_compile=xla)
    def train_step(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.cast(model(x), tf.float32) - x))
        grads = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
        return loss

    step = tfls.rewrite(train_step, "adaptive") if rewritten else train_step
    losses, scaling = [], []
    for number, _ in enumerate(steps, 1):
        if rewritten and number == _planted_step(len(steps)):
            step(patches * 255)
            losses.append(math.nan)
        else:
            losses.append(float(step(patches)))
        if rewritten:
            scaling.append(_latest_scaling(step.scaler))
    return _Run(losses, scaling, np.asarray(model(patches), np.float32))


def _latest_scaling(scaler: tfls.LossScaler) -> _Scaling:
    scale, amax = float(scaler.state.last_scale), float(scaler.state.last_amax)
    limit = FLOAT16_OVERFLOW / amax if 0 < amax < math.inf else math.nan
    return _Scaling(scale, limit, skipped=not scaler.last_applied)


def _table(runs: dict[str, _Run]) -> str:
    rows = [
        [
            name,
            f"{result.lowest_loss:.5f}",
            f"{result.lowest_loss / runs['float32'].lowest_loss - 1:+.1%}",
            sum(step.skipped for step in result.scaling) if result.scaling else "-",
            format_scale(result.scaling[-1].scale) if result.scaling else "-",
        ]
        for name, result in runs.items()
    ]
    return format_table(["run", "lowest loss", "vs float32", "skipped steps", "last scale"], rows)


def _draw(figure: Any, runs: dict[str, _Run], images: dict[str, np.ndarray]) -> None:
    figure.set_size_inches(12, 6.2)
    top, bottom = figure.subfigures(2, height_ratios=[3, 2])
    loss_axes, scale_axes = top.subplots(1, 2)
    _draw_losses(loss_axes, runs)
    _draw_scale(scale_axes, runs["float16, rewritten"].scaling)
    for axes in loss_axes, scale_axes:
        axes.spines[["top", "right"]].set_visible(False)
    for axes, (name, image) in zip(bottom.subplots(1, len(images)), images.items(), strict=True):
        axes.imshow(image[_DETAIL], interpolation="nearest")
        axes.set_title(name)
        axes.set_axis_off()
    bottom.supxlabel(_CREDIT, fontsize="small", color="0.4")


def _draw_losses(axes: Any, runs: dict[str, _Run]) -> None:
    for (name, result), color in zip(runs.items(), ["0.2", "tab:red", "tab:blue"], strict=True):
        numbers = np.arange(len(result.losses)) + 1
        label = f"{name}: lowest {result.lowest_loss:.5f}"
        axes.plot(numbers, result.losses, color=color, label=label)
    # The first steps' losses are far higher, and would flatten the rest.
    lowest = min(result.lowest_loss for result in runs.values())
    axes.set(title="Mean squared error", xlabel="step", ylim=(0.9 * lowest, 2.8 * lowest))
    axes.legend(frameon=False, loc="upper right")


def _draw_scale(axes: Any, scaling: list[_Scaling]) -> None:
    scales, limits, skipped = (np.array(column) for column in zip(*scaling, strict=True))
    numbers = np.arange(len(scaling)) + 1
    axes.plot(numbers, limits, color="0.7", label="where weight gradients would overflow")
    axes.plot(numbers, scales, color="tab:blue", drawstyle="steps-mid", label="the scale")
    axes.plot(numbers[skipped], scales[skipped], "x", color="black", label="a skipped step")
    if planted := _planted_step(len(scaling)):
        axes.annotate(
            f"planted, in this run only:\n{_PLANTED}",
            (planted, scales[planted - 1]),
            xytext=(0.62, 0.45),
            textcoords="axes fraction",
            ha="center",
            arrowprops={"arrowstyle": "->", "shrinkB": 14},
        )
    # The scale is found in a handful of steps, which a linear axis would hide.
    axes.set(title="Loss scale of the rewritten run", xlabel="step (logarithmic)", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yscale("log", base=2)
    axes.legend(frameon=False, loc="lower right")
