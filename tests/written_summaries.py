"""Reading back what was written for TensorBoard."""

import collections

import tensorflow as tf


def scalars(directory):
    """For each tag, its value at each step."""
    found = collections.defaultdict(dict)
    for path in directory.rglob("*tfevents*"):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    found[value.tag][event.step] = value.simple_value
                elif value.metadata.plugin_data.plugin_name == "scalars":
                    found[value.tag][event.step] = float(tf.make_ndarray(value.tensor))
    return found
