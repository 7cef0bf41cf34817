"""What the Keras 3, Keras 2 and TensorFlow 1 integrations share. It imports no Keras.

`keras_wrapper.py` and `keras_model.py` are the ways in. They stand on `files/`, and that on
`model/` and `wrapper/`.
"""
