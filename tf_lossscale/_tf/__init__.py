"""Every use of a private TensorFlow or Keras API, one subject a file."""
