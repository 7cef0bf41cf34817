"""Scalers in Keras's files, configs and state trees."""
