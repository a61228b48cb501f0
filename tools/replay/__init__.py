"""The parts of tools/gpu_replay. Only `exporting` and `lowering` may import TensorFlow or tfpar."""
