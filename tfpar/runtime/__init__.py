"""The compiled step, and the reduction of gradients and metrics."""
