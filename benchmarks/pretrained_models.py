"""Pretrained models from Hugging Face, each with a task to fine-tune it on.

They need transformers 4.49 and the tf-keras that matches TensorFlow. (transformers 4.57 cannot
load these weights into its TensorFlow classes.) The text is that of Python's help topics,
copyright the Python Software Foundation, under the PSF License. The photos are scikit-learn's two,
by vultilion and danielbuechele on Flickr, under CC BY 2.0.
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

    def __init__(self, policy):
        tf_keras.mixed_precision.set_global_policy(policy)
        self.model = self.model_class.from_pretrained(self.name)
        tf_keras.mixed_precision.set_global_policy("float32")
        self.variables = self.model.trainable_variables


class TextTask(Task):
    batch_shape: tuple[int, int]

    def __init__(self, policy):
        super().__init__(policy)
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


class DistilGpt2(TextTask):
    """Predicts each next token."""

    name = "distilbert/distilgpt2"
    model_class = transformers.TFGPT2LMHeadModel
    batch_shape = 2, 33

    def loss(self, passages, training):
        logits = self.model(passages[:, :-1], use_cache=False, training=training).logits
        return _cross_entropy(passages[:, 1:], tf.cast(logits, tf.float32))


class MiniLm(TextTask):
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


class FlanT5(TextTask):
    """Continues each passage's first half."""

    name = "google/flan-t5-small"
    model_class = transformers.TFT5ForConditionalGeneration
    batch_shape = 4, 64

    def loss(self, passages, training):
        given, wanted = tf.split(passages, 2, axis=1)
        so_far = tf.pad(wanted[:, :-1], [[0, 0], [1, 0]])
        outputs = self.model(given, decoder_input_ids=so_far, use_cache=False, training=training)
        return _cross_entropy(wanted, tf.cast(outputs.logits, tf.float32))


class ResNet(Task):
    """Tells pieces of a temple's photo from pieces of a flower's, with the batch's statistics."""

    name = "microsoft/resnet-50"
    model_class = transformers.TFResNetForImageClassification
    pieces, side = 8, 128
    classes = 698, 985  # ImageNet's palace and daisy.

    def batch(self, step):
        import sklearn.datasets  # The other tasks do without it.

        photos = sklearn.datasets.load_sample_images().images
        corners = np.random.default_rng(step).integers(427 - self.side, size=(self.pieces, 2))
        pieces = [
            photos[at % 2][top : top + self.side, left : left + self.side]
            for at, (top, left) in enumerate(corners)
        ]
        return tf.constant((np.transpose(pieces, [0, 3, 1, 2]) - 114.0) / 58, tf.float32)

    def loss(self, images, training):
        # It has no dropout, so `training` would only turn the batch's statistics off.
        logits = self.model(images, training=True).logits
        return _cross_entropy(self.classes * (self.pieces // 2), tf.cast(logits, tf.float32))


def _cross_entropy(labels, logits):
    return tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(tf.convert_to_tensor(labels), logits)
    )


TASKS = {"distilgpt2": DistilGpt2, "minilm": MiniLm}
