"""Optional packages, which are named with their install command when missing."""

import importlib
from typing import Any

import tensorflow as tf

# The newest TensorFlow Probability refuses to load on these.
_PROBABILITY_FOR = {"2.15": "==0.23.0", "2.16": "==0.24.0", "2.17": "==0.24.0"}


def packages_of(extra: str) -> list[str]:
    """What to give pip for an extra, whose own name works only in a clone."""
    release = ".".join(tf.__version__.split(".")[:2])
    # Any other tf-keras would make pip replace TensorFlow. Up to 2.15, Keras 2 comes with it.
    keras_2 = [] if release == "2.15" else [f"tf-keras~={release}.0"]
    return {
        "demo": ["matplotlib", "pillow", "scikit-learn", "tqdm"],
        "plot": ["matplotlib"],
        "simulate": ["tensorflow-probability" + _PROBABILITY_FOR.get(release, ""), *keras_2],
    }[extra]


def require(module: str, extra: str) -> Any:
    """Imports `module`, which comes with the given extra of this package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which did not load ({error}). "
            f"Install it with: pip install {' '.join(packages_of(extra))}"
        ) from error
