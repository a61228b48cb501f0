"""How tfpar's own ops are spelled in TensorFlow's."""
