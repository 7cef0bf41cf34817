"""Made-up workloads, drawn with TensorFlow Probability."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_lossscale._extras import require
from tf_lossscale.config.settings import choose
from tf_lossscale.replay.trace import Trace
from tf_lossscale.rules import checks

WORKLOADS = ("log_normal", "heavy_tailed", "drifting", "spiking")


def simulate(workload: str, steps: int = 10_000, seed: int = 0) -> Trace:
    """Draws a trace whose log2 amax is centred on -6, with noise of half a bit.

    The noise is normal for "log_normal", and Student's t with 3 degrees of freedom for
    "heavy_tailed". "drifting" adds a random walk of 0.05 bits a step, and "spiking"
    adds 4 to 12 bits to one step in 500.
    """
    workload = choose("workload", workload, WORKLOADS)
    steps = checks.count("steps", steps)
    distributions = require("tensorflow_probability", "simulate").distributions

    def draw(distribution: Any, stream: int) -> np.ndarray:
        key = tf.constant([seed, stream], tf.int32)
        return np.asarray(distribution.sample(steps, seed=key), np.float64)

    if workload == "heavy_tailed":
        bits = draw(distributions.StudentT(3.0, -6.0, 0.5), 0)
    else:
        bits = draw(distributions.Normal(-6.0, 0.5), 0)
    if workload == "drifting":
        bits += np.cumsum(draw(distributions.Normal(0.0, 0.05), 1))
    if workload == "spiking":
        spikes = draw(distributions.Bernoulli(probs=1 / 500), 1)
        bits += spikes * draw(distributions.Uniform(4.0, 12.0), 2)
    return Trace(amax=np.exp2(np.clip(bits, -126, 127)))
