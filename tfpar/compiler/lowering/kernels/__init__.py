"""How collectives, and ops inside XLA, are spelled in TensorFlow's ops."""
