"""Fine-tunes flan-t5-small, which gives NaN under `mixed_float16`, with autocast and without.

It downloads the model, and needs `pip install transformers==4.49.0 tf-keras` and 6 GB of memory.
"""

import numpy as np
import tensorflow as tf
import tf_keras
import transformers

import tf_lossscale as tfls

NAME, STEPS, BATCH = "google/flan-t5-small", 30, 8
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)


def batch(number):
    """The task is to spell out five digits."""
    rows = np.random.default_rng(number).integers(10, size=(BATCH, 5))
    questions = ["Spell out: " + ", ".join(map(str, row)) for row in rows]
    answers = [" ".join(DIGITS[digit] for digit in row) for row in rows]
    inputs = tokenizer(questions, padding="max_length", max_length=24, return_tensors="tf")
    return {**inputs, "labels": tokenizer(answers, return_tensors="tf").input_ids}


def fine_tune(autocast):
    model = transformers.TFT5ForConditionalGeneration.from_pretrained(NAME)
    optimizer = tf_keras.optimizers.legacy.Adam(1e-4)

    @tf.function
    def step(inputs):
        with tf.GradientTape() as tape:
            # Without dropout, so that the two runs can be compared step by step.
            loss = tf.reduce_mean(model(inputs, training=False, use_cache=False).loss)
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        return loss

    if autocast:
        step = tfls.rewrite(step, autocast=True)
    losses = [float(step(batch(number))) for number in range(STEPS)]
    if autocast:
        print(f"{step.plan.autocast.share:.1%} of the heavy arithmetic is float16.")
        print(step.scaler.report())
    return losses


plain, narrowed = fine_tune(autocast=False), fine_tune(autocast=True)
print("step  float32  autocast")
for number, pair in enumerate(zip(plain, narrowed, strict=True), 1):
    print(f"{number:4}  {pair[0]:7.4f}  {pair[1]:8.4f}")
print(f"Largest difference: {np.max(np.abs(np.subtract(plain, narrowed))):.4f}")
