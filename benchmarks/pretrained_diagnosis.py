"""Mends flan-t5-small by one call of `diagnose`: `python -m benchmarks.pretrained_diagnosis`.

It diagnoses the model under `mixed_float16`, follows all the advice once, and compares the mended
model's gradients with float32's. It needs what `pretrained_models` does.
"""

import argparse
import contextlib
import time
from unittest import mock

import numpy as np
import tensorflow as tf
import tf_keras
import transformers

import tf_lossscale as tfls

NAME = "google/flan-t5-small"
SCALE = 128
PAIRS = [
    ("Translate to German: The house is wonderful and the garden is large.", "Das Haus ist schön."),
    ("Summarize: it rains.", "Rain falls today"),
]


def load(policy: str):
    tf_keras.mixed_precision.set_global_policy(policy)
    model = transformers.TFT5ForConditionalGeneration.from_pretrained(NAME)
    tf_keras.mixed_precision.set_global_policy("float32")
    return model


def step_of(model):
    scaler = tfls.LossScaler(SCALE)

    def step(ids, mask, labels):
        shifted = tf.pad(labels[:, :-1], [[0, 0], [1, 0]])
        with tf.GradientTape() as tape:
            outputs = model(ids, mask, decoder_input_ids=shifted, use_cache=False)
            logits = tf.cast(outputs.logits, tf.float32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        grads, _ = scaler.gradient(tape, loss, model.trainable_variables)
        return loss, [tf.convert_to_tensor(grad) for grad in grads]

    return step


def layers_by_path(layer, prefix=""):
    for child in layer._flatten_layers(recursive=False, include_self=False):
        yield prefix + child.name, child
        yield from layers_by_path(child, f"{prefix}{child.name}/")


def smaller_masks():
    """Stands for an edit of the library's two lines that multiply a mask by -1e9."""
    multiply = tf.Tensor.__mul__

    def smaller(x, y):
        return multiply(x, -1e4 if isinstance(y, float) and y == -1e9 else y)

    return mock.patch.object(tf.Tensor, "__mul__", smaller)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", help="a file for the first diagnosis's picture")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    inputs, labels = (
        tokenizer(list(texts), padding=True, return_tensors="tf")
        for texts in zip(*PAIRS, strict=True)
    )
    batch = inputs.input_ids, inputs.attention_mask, labels.input_ids
    true_loss, true = step_of(load("float32"))(*batch)

    model = load("mixed_float16")
    start = time.process_time()
    diagnosis = tfls.diagnose(step_of(model), *batch)
    print(f"{diagnosis}\n\nThat took {time.process_time() - start:.0f} s of processor time.\n")
    if options.picture:
        diagnosis.plot(options.picture)

    layers = dict(layers_by_path(model))
    widened = {path for finding in diagnosis.findings for path in finding.layers}
    for path in widened:
        layers[path]._set_dtype_policy("float32")
    has_masks = any(finding.kind == "bad_constant" for finding in diagnosis.findings)
    with smaller_masks() if has_masks else contextlib.nullcontext():
        loss, found = step_of(model)(*batch)
        print(f"With {len(widened)} layers in float32:\n{tfls.diagnose(step_of(model), *batch)}")
    errors = [tf.norm(a - b) / tf.norm(b) for a, b in zip(found, true, strict=True)]
    print(f"\nThe loss is {loss:.4f}, and {true_loss:.4f} in float32.")
    print(f"The median gradient is {np.median(errors):.2%} off, the worst {np.max(errors):.2%}.")


if __name__ == "__main__":
    main()
