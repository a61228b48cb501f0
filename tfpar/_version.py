"""tfpar's version, for the modules that cannot import the package without a circle."""

__version__ = "0.1.0"
