"""Two pretrained models from Hugging Face, each with a task to fine-tune it on.

They need transformers 4.49 and the tf-keras that matches TensorFlow. (transformers 4.57 cannot
load these weights into its TensorFlow classes.) The text is that of Python's help topics,
copyright the Python Software Foundation, under the PSF License.
"""

import pydoc_data.topics

import numpy as np
import tensorflow as tf
import tf_keras
import transformers


class Task:
    """A pretrained model under a Keras dtype policy, with float32 weights and a float32 loss."""

    name: str
    model_class: type
    batch_shape: tuple[int, int]

    def __init__(self, policy):
        tf_keras.mixed_precision.set_global_policy(policy)
        self.model = self.model_class.from_pretrained(self.name)
        tf_keras.mixed_precision.set_global_policy("float32")
        self.variables = self.model.trainable_variables
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        topics = dict.fromkeys(pydoc_data.topics.topics.values())
        text = " ".join(" ".join(topics).split())
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        self.tokens = np.array(tokens, "int32")

    def batch(self, step):
        """Passages from random places, always the same ones for a step."""
        rows, length = self.batch_shape
        starts = np.random.default_rng(step).integers(len(self.tokens) - length, size=rows)
        return tf.constant(self.tokens[starts[:, None] + np.arange(length)])


class DistilGpt2(Task):
    """Predicts each next token."""

    name = "distilbert/distilgpt2"
    model_class = transformers.TFGPT2LMHeadModel
    batch_shape = 2, 33

    def loss(self, passages, training):
        logits = self.model(passages[:, :-1], use_cache=False, training=training).logits
        return _cross_entropy(passages[:, 1:], tf.cast(logits, tf.float32))


class MiniLm(Task):
    """Matches each passage's first half to its second half, among those of the batch."""

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model_class = transformers.TFBertModel
    batch_shape = 8, 28
    # The usual factor on cosine similarities, which alone span too little for a softmax.
    sharpness = 20.0

    def loss(self, passages, training):
        halves = tf.concat(tf.split(passages, 2, axis=1), axis=0)
        halves = tf.pad(halves, [[0, 0], [1, 0]], constant_values=self.tokenizer.cls_token_id)
        halves = tf.pad(halves, [[0, 0], [0, 1]], constant_values=self.tokenizer.sep_token_id)
        states = tf.cast(self.model(halves, training=training).last_hidden_state, tf.float32)
        first, second = tf.split(tf.math.l2_normalize(tf.reduce_mean(states, 1), -1), 2)
        similarities = tf.matmul(first, second, transpose_b=True) * self.sharpness
        return _cross_entropy(tf.range(len(passages)), similarities)


def _cross_entropy(labels, logits):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


TASKS = {"distilgpt2": DistilGpt2, "minilm": MiniLm}
