"""Small graphs for the tests of single stages."""

import tensorflow as tf

from tf_lossscale.graph_rewrite.decide.analysis import Analysis, Options
from tf_lossscale.graph_rewrite.find.regions import find_regions
from tf_lossscale.graph_rewrite.view.graph import Body, Library

VECTOR = tf.TensorSpec([3])


def graph_of(fn, *specs):
    graph_of.latest = tf.function(fn, autograph=False)  # A graph is emptied with its function.
    return graph_of.latest.get_concrete_function(*(specs or [VECTOR])).graph


def body_of(fn, *specs):
    return Body(graph_of(fn, *specs))


def regions_of(fn, *specs):
    return find_regions(body_of(fn, *specs), Library())


def analysis_of(fn, *specs, **options):
    return Analysis(graph_of(fn, *specs), Options(**options))


def gradient(fn, source, seed=None):
    with tf.GradientTape() as tape:
        tape.watch(source)
        target = fn(source)
    return tape.gradient(target, source, seed)


def through(backward):
    """The identity, with this function as its gradient."""

    @tf.custom_gradient
    def identity(x):
        return tf.identity(x), backward

    return identity


def types(nodes):
    return sorted(node.type for node in nodes)
