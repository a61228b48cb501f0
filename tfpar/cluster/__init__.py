"""Who this process is, and starting workers. Nothing here imports TensorFlow."""
