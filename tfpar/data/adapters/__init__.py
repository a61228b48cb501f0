"""An adapter for each kind of input that Keras takes."""
