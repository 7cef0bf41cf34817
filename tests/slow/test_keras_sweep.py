"""The rewrite's oracle over every layer, loss and optimizer that Keras 3 exports: `make layers`."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from graph_rewrite import oracle
from graph_rewrite.oracle import TINY
from keras import layers

BATCH, CHANNELS, SIDE = 4, 3, 6
LEFT_OUT = {
    "a base class": {"Layer", "Wrapper", "Loss", "Optimizer", "InputLayer"},
    "for another backend": {"FlaxLayer", "JaxLayer", "TorchModuleWrapper"},
    "takes no tensor of a model": {"MaxNumBoundingBoxes", "TFSMLayer"},
    "a second scaler, which is refused": {"LossScaleOptimizer"},
}
#: Values for the required arguments, by name. A function is given the policy.
REQUIRED = {
    "activation": "gelu",
    "axes": -1,
    "cell": lambda dtype: layers.GRUCell(3, dtype=dtype),
    "cells": lambda dtype: [layers.LSTMCell(3, dtype=dtype), layers.GRUCell(3, dtype=dtype)],
    "dims": (2, 1),
    "equation": "abc,cd->abd",
    "function": lambda _: tf.sin,
    "layer": lambda dtype: layers.Dense(3, dtype=dtype),
    "layers": lambda dtype: [layers.Rescaling(2.0, dtype=dtype), layers.RandomFlip(dtype=dtype)],
    "output_shape": (SIDE, 2),
    "target_shape": (-1,),
    **dict.fromkeys(["factor", "height_factor", "width_factor", "rate", "scale", "stddev"], 0.25),
    **dict.fromkeys(["filters", "kernel_size", "output_size", "pool_size", "n", "units"], 2),
    **dict.fromkeys(["head_dim", "key_dim", "num_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["height", "width", "input_dim", "output_dim", "num_bins"], 4),
    "num_query_heads": 4,
}
SPECTRUM = {"fft_length": 8}
OPTIONS = {
    "ActivityRegularization": {"l2": 2.0**-8},
    "AugMix": {"num_chains": 1, "chain_depth": 1},
    "Bidirectional": {"layer": lambda dtype: layers.LSTM(2, dtype=dtype)},
    "CategoryEncoding": {"num_tokens": 4},
    "ContrastLimitedAdaptiveHistogramEqualization": {"tile_grid_size": (2, 2)},
    "Discretization": {"bin_boundaries": [0.5]},
    "Equalization": {"bins": 4},
    "GroupNormalization": {"groups": 3},
    "IntegerLookup": {"vocabulary": [1, 2]},
    "MelSpectrogram": {**SPECTRUM, "sequence_stride": 4, "num_mel_bins": 2, "power_to_db": False},
    "Normalization": {"mean": 0.5, "variance": 2.0},
    "RandAugment": {"num_ops": 1},
    "RandomColorJitter": {"contrast_factor": 0.2, "saturation_factor": 0.2, "hue_factor": 0.2},
    "RandomPosterization": {"factor": 4},
    "RandomShear": {"x_factor": 0.2},
    "STFTSpectrogram": {**SPECTRUM, "frame_length": 4, "frame_step": 2, "mode": "psd"},
    "StringLookup": {"vocabulary": ["1", "2"]},
    "TextVectorization": {"vocabulary": ["1", "2"], "output_sequence_length": 4},
}
INDICES = np.arange(BATCH * 4).reshape(BATCH, 4) % 3
MERGING = {"Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"}
#: How to call a layer on activations, where that is not `layer(h)`.
CALLS = {
    **dict.fromkeys(
        MERGING | {"Attention", "AdditiveAttention"},
        lambda layer, h: layer([h, h[::-1] ** 2], training=True),
    ),
    **dict.fromkeys(
        ["GroupedQueryAttention", "MultiHeadAttention"],
        lambda layer, h: layer(h, h, use_causal_mask=True, training=True),
    ),
    **dict.fromkeys(
        ["GRUCell", "LSTMCell", "SimpleRNNCell", "StackedRNNCells"],
        lambda layer, h: layer(h[:, 0], layer.get_initial_state(BATCH))[0],
    ),
    "MelSpectrogram": lambda layer, h: layer(tf.reshape(h, [BATCH, -1])),
    "RepeatVector": lambda layer, h: layer(h[:, 0]),
}
#: These take no activations. Their output multiplies them.
SOURCES = {
    **dict.fromkeys(
        ["CategoryEncoding", "Embedding", "Hashing", "IntegerLookup", "ReversibleEmbedding"],
        lambda: tf.constant(INDICES),
    ),
    "Discretization": lambda: tf.constant(INDICES, tf.float32),
    "HashedCrossing": lambda: (tf.constant(INDICES[:, 0]), tf.constant(INDICES[:, 1])),
    "StringLookup": lambda: tf.strings.as_string(INDICES),
    "TextVectorization": lambda: tf.strings.as_string(INDICES[:, 0]),
}
#: These use an op that has no float16 kernel on the CPU.
IN_FLOAT32 = {
    *["AdaptiveAveragePooling3D", "AdaptiveMaxPooling3D", "AveragePooling3D", "MaxPooling3D"],
    *["CutMix", "RandomElasticTransform", "RandomErasing", "RandomGaussianBlur"],
}


def exported(module, base):
    classes = {c for c in vars(module).values() if inspect.isclass(c) and issubclass(c, base)}
    return sorted({c.__name__ for c in classes}.difference(*LEFT_OUT.values()))


def make_layer(name, policy):
    kind = getattr(layers, name)
    parameters = inspect.signature(kind.__init__).parameters
    given = {
        key: REQUIRED[key]
        for key, one in list(parameters.items())[1:]
        if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD
    }
    given |= {"value_range": (0, 1)} if "value_range" in parameters else {}
    given |= OPTIONS.get(name, {})
    given = {key: one(policy) if callable(one) else one for key, one in given.items()}
    return kind(**given, **({} if name in ("Pipeline", *SOURCES) else {"dtype": policy}))


def batch_for(name):
    sides = int(name[-2]) if name[-2:] in ("1D", "2D", "3D") else 1
    sides = int(name[-11]) if name.endswith("DTranspose") else sides
    if "image_preprocessing" in getattr(layers, name).__module__ or name == "Pipeline":
        sides = 2
    steps = [2] if name.startswith("ConvLSTM") else []
    shape = BATCH, *steps, *[SIDE] * sides, CHANNELS
    return tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32)


def weighted_mean(output):
    """Uneven weights, since a normalised output has a constant mean."""
    output = tf.reshape(tf.cast(output, tf.float32), [-1])
    return tf.reduce_mean(output * tf.sin(tf.range(tf.size(output), dtype=tf.float32) + 1))


def check(make_head, batch, make_optimizer=lambda: keras.optimizers.SGD(0.1, momentum=0.5)):
    """A float16 layer under a head, which is a layer or `None`, and a function to the loss."""

    def case(run):
        keras.utils.set_random_seed(0)
        policy = "mixed_float16" if run.dtype == tf.float16 else "float32"
        stem, optimizer = layers.Dense(CHANNELS, "sigmoid", dtype=policy), make_optimizer()
        layer, loss_of = make_head(policy)
        parts = [stem, *filter(None, [layer])]

        def weights():
            return [weight for part in parts for weight in part.trainable_variables]

        # A step that made variables would be traced twice, for the same graph.
        loss_of(stem(batch))
        optimizer.build(weights())
        run.model(weights, lambda: [v for v in optimizer.variables if v.shape])

        def step(x, gains):
            with tf.GradientTape() as tape:
                loss = loss_of(stem(x)) * gains[0]
            grads = tape.gradient(loss, weights(), unconnected_gradients="zero")
            grads = [tf.convert_to_tensor(grad) / TINY for grad in grads]
            optimizer.apply_gradients(zip(grads, weights(), strict=True))
            run.state = [v for part in parts for v in part.non_trainable_variables]

        return step

    oracle.check(case, batch)


@pytest.mark.parametrize("name", exported(layers, keras.Layer))
def test_layer(name):
    def make_head(policy):
        layer = make_layer(name, "float32" if name in IN_FLOAT32 else policy)

        def loss_of(h):
            if name in SOURCES:
                return weighted_mean(layer(SOURCES[name]())) * weighted_mean(h)
            call = CALLS.get(name, lambda layer, h: layer(h, training=True))
            # Some layers pass no gradient back, and the second term then trains the stem.
            loss = weighted_mean(call(layer, h)) + weighted_mean(h[::-1]) / 16
            return loss + sum(tf.cast(one, tf.float32) for one in layer.losses)

        return layer, loss_of

    check(make_head, batch_for(name))


@pytest.mark.parametrize("name", exported(keras.losses, keras.losses.Loss))
def test_loss(name):
    labels = np.arange(BATCH * SIDE).reshape(BATCH, SIDE) % CHANNELS
    loss = getattr(keras.losses, name)()

    def loss_of(h):
        h += 0  # Keras would take a sigmoid's logits in its place, but only in float32.
        if name == "CTC":
            return loss(labels[:, 1:3], h)
        if name == "Circle":
            return loss(labels.ravel()[:8], tf.reshape(h, [-1, CHANNELS])[:8] / 2)
        sparse = name.startswith("Sparse") or "Generalized" in name
        return loss(labels if sparse else 0.8 * tf.one_hot(labels, CHANNELS) + 0.1, h)

    check(lambda _: (None, loss_of), batch_for("Dense"))


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("name", exported(keras.optimizers, keras.Optimizer))
def test_optimizer(name, averaged):
    options = {"use_ema": True, "weight_decay": 0.01, "clipnorm": 0.01} if averaged else {}

    def make_optimizer():
        if name != "MultiOptimizer":
            return getattr(keras.optimizers, name)(0.01, **options)
        adam, sgd = keras.optimizers.Adam(**options), keras.optimizers.SGD(**options)
        return keras.optimizers.MultiOptimizer(lambda v: adam if v.name == "bias" else sgd)

    check(lambda _: (None, weighted_mean), batch_for("Dense"), make_optimizer)
