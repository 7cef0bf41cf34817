"""`tf-lossscale demo`: two ways in which float16 fails, and what mends each.

An autoencoder learns the 8x8 patches of a photo. Its loss is a plain mean over 814,080
values, so each one's gradient is too small for float16, and loss scaling brings them back. The
rewritten run alone is also handed one bad batch, so that there is a step to skip.

Then the loss gains a texture term, as in style transfer. That is a matrix product beyond
float16's range, which no loss scale reaches, and autocast does.
"""

import dataclasses
import math
import timeit
from collections.abc import Callable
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
# A run is given up after this many losses in a row that are not finite.
_PATIENCE = 10


class _Way(NamedTuple):
    """One way to train, with the colour of its curve."""

    name: str
    policy: str
    color: str
    rewritten: bool = False
    autocast: bool = False


_FLOAT32 = _Way("float32", "float32", "0.2")
_FLOAT16 = _Way("float16", "mixed_float16", "tab:red")
_REWRITTEN = _Way("float16, rewritten", "mixed_float16", "tab:blue", rewritten=True)
_AUTOCAST = _Way("float32, autocast", "float32", "tab:green", rewritten=True, autocast=True)
_Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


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
        return min(filter(math.isfinite, self.losses), default=math.nan)


def run(*, steps: int, seed: int, output: str) -> None:
    """Trains with each loss in several ways, prints two tables and saves a picture."""
    figure = figure_for(output, "--output", "demo")
    require("PIL", "demo")
    photo = require("sklearn.datasets", "demo").load_sample_image("flower.jpg")
    progress_bar = require("tqdm", "demo").trange

    rows, columns = (side // _PATCH for side in photo.shape[:2])
    photo = photo[: rows * _PATCH, : columns * _PATCH].astype(np.float32) / 255
    tiles = photo.reshape(rows, _PATCH, columns, _PATCH, 3).swapaxes(1, 2)
    patches = tf.constant(tiles.reshape(rows * columns, -1))
    xla = _float16_is_slow()

    def train(way: _Way, loss: _Loss, count: int, planted: int = 0) -> _Run:
        numbers = progress_bar(1, count + 1, desc=f"{way.name:18}")
        return _train(patches, way, loss, xla, seed, numbers, planted)

    planted = _planted_step(steps)
    runs = {
        way: train(way, _pixel_loss, steps, planted if way.rewritten else 0)
        for way in (_FLOAT32, _FLOAT16, _REWRITTEN)
    }
    print(f"\nGradients too small for float16:\n\n{_table(runs)}\n")
    if planted:
        print(f"Planted at step {planted}, in the rewritten run only: {_PLANTED}.\n")
    textured = {
        way: train(way, _texture_loss, math.ceil(steps / 4))
        for way in (_FLOAT32, _FLOAT16, _REWRITTEN, _AUTOCAST)
    }
    print(f"\nWith a texture loss, a product too large for float16:\n\n{_table(textured)}\n")
    if xla:
        print("This TensorFlow's float16 is slow, so the steps ran under XLA, on stock ops.")
    else:
        print(f"Gradients were checked by the {tfls.backend()} backend.")
    images = {
        way.name: result.reconstruction.reshape(tiles.shape).swapaxes(1, 2).reshape(photo.shape)
        for way, result in runs.items()
    }
    _draw(figure, runs, textured, {"original": photo, **images})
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


def _pixel_loss(x: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.square(tf.cast(output, tf.float32) - x))


def _texture_loss(x: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Also compares the Gram matrices, of pixels from 0 to 255 as style transfer has them."""

    def gram(patches: tf.Tensor) -> tf.Tensor:
        sums = tf.matmul(255 * patches, 255 * patches, transpose_a=True)
        return tf.cast(sums, tf.float32) / (len(patches) * 255.0**2)

    return _pixel_loss(x, output) + tf.reduce_mean(tf.square(gram(output) - gram(x)))


def _train(
    patches: tf.Tensor, way: _Way, loss_of: _Loss, xla: bool, seed: int, steps: Any, planted: int
) -> _Run:
    keras, policy = tf.keras, way.policy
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
            loss = loss_of(x, model(x))
        grads = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
        return loss

    step = train_step
    if way.rewritten:
        step = tfls.rewrite(train_step, "adaptive", autocast=way.autocast)
    losses, scaling = [], []
    for number in steps:
        if number == planted:
            step(patches * 255)
            losses.append(math.nan)
        else:
            losses.append(float(step(patches)))
        if way.rewritten:
            scaling.append(_latest_scaling(step.scaler))
        if number >= _PATIENCE and not any(map(math.isfinite, losses[-_PATIENCE:])):
            break
    return _Run(losses, scaling, np.asarray(model(patches), np.float32))


def _latest_scaling(scaler: tfls.LossScaler) -> _Scaling:
    scale, amax = float(scaler.state.last_scale), float(scaler.state.last_amax)
    limit = FLOAT16_OVERFLOW / amax if 0 < amax < math.inf else math.nan
    return _Scaling(scale, limit, skipped=not scaler.last_applied)


def _table(runs: dict[_Way, _Run]) -> str:
    def loss_cells(lowest: float) -> list[str]:
        if math.isnan(lowest):
            return ["NaN", "-"]
        return [f"{lowest:.5f}", f"{lowest / runs[_FLOAT32].lowest_loss - 1:+.1%}"]

    rows = [
        [
            way.name,
            *loss_cells(result.lowest_loss),
            sum(step.skipped for step in result.scaling) if result.scaling else "-",
            format_scale(result.scaling[-1].scale) if result.scaling else "-",
        ]
        for way, result in runs.items()
    ]
    return format_table(["run", "lowest loss", "vs float32", "skipped steps", "last scale"], rows)


def _draw(
    figure: Any, runs: dict[_Way, _Run], textured: dict[_Way, _Run], images: dict[str, np.ndarray]
) -> None:
    figure.set_size_inches(15, 7.2)
    top, bottom = figure.subfigures(2, height_ratios=[3, 2.3])
    texture_axes, loss_axes, scale_axes = top.subplots(1, 3)
    _draw_losses(texture_axes, textured, "A product too large for float16: autocast", 8)
    _draw_losses(loss_axes, runs, "Gradients too small for float16: loss scaling", 3.2)
    _draw_scale(scale_axes, runs[_REWRITTEN].scaling)
    for axes in texture_axes, loss_axes, scale_axes:
        axes.spines[["top", "right"]].set_visible(False)
    for axes, (name, image) in zip(bottom.subplots(1, len(images)), images.items(), strict=True):
        axes.imshow(image[_DETAIL], interpolation="nearest")
        axes.set_title(name)
        axes.set_axis_off()
    bottom.supxlabel(_CREDIT, fontsize="small", color="0.4")


def _draw_losses(axes: Any, runs: dict[_Way, _Run], title: str, height: float) -> None:
    for way, result in runs.items():
        numbers = np.arange(len(result.losses)) + 1
        failed = math.isnan(result.lowest_loss)
        label = f"{way.name}: " + ("NaN" if failed else f"lowest {result.lowest_loss:.5f}")
        style = "--" if way.autocast else "-"
        axes.plot(numbers, result.losses, style, color=way.color, label=label)
    # The first steps' losses are far higher, and would flatten the rest.
    lowest = runs[_FLOAT32].lowest_loss
    axes.set(title=title, xlabel="step", ylabel="loss", ylim=(0.9 * lowest, height * lowest))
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
            xytext=(0.56, 0.45),
            textcoords="axes fraction",
            ha="center",
            arrowprops={"arrowstyle": "->", "shrinkB": 14},
        )
    # The scale is found in a handful of steps, which a linear axis would hide.
    axes.set(title="Loss scale of the rewritten run", xlabel="step (logarithmic)", xscale="log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yscale("log", base=2)
    axes.legend(frameon=False, loc="lower right")
