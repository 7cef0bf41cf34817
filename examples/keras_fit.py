"""Keras's `fit`, with one line added."""

import digits
import tensorflow as tf

import tf_lossscale as tfls

# `tf.keras` is Keras 2 on TensorFlow 2.15, and Keras 3 after that.
scaling = tfls.tf_keras if tf.__version__.startswith("2.15.") else tfls.keras

tf.keras.utils.set_random_seed(0)
model = digits.network()
model.compile(
    tf.keras.optimizers.Adam(0.01),
    tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)
scaler = scaling.rewrite_model(model, tfls.Adaptive())
model.fit(*digits.TRAIN, 100, epochs=10, verbose=2)

print(scaler.report())
print(f"Test accuracy: {digits.accuracy(model):.3f}")
