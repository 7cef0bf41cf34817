"""Which of Keras 3, Keras 2 and Estimators this TensorFlow has."""

import pytest
import tensorflow as tf

import tf_lossscale as tfls

HAS_ESTIMATOR = tf.__version__.startswith("2.15.")
#: The Keras behind `tf.keras`, and all that can be imported.
DEFAULT_KERAS = 2 if HAS_ESTIMATOR else 3
KERAS_VERSIONS = (2,) if HAS_ESTIMATOR else (3, 2)

needs_estimator = pytest.mark.skipif(not HAS_ESTIMATOR, reason="Estimators ended with 2.15")
needs_keras_3 = pytest.mark.skipif(HAS_ESTIMATOR, reason="TensorFlow 2.15 has no Keras 3")


def keras_of(version):
    # `make tensorflows` installs no Keras 2.
    return tf.keras if HAS_ESTIMATOR else pytest.importorskip({3: "keras", 2: "tf_keras"}[version])


def adapter_of(version):
    return tfls.keras if version == 3 else tfls.tf_keras
