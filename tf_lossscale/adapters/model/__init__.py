"""A Keras model in training: its optimizers, its step, its batches and its callbacks."""
