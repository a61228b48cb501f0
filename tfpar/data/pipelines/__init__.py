"""`tfpar.data.pipeline` and its stages."""
