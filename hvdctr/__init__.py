"""From a TensorFlow+Horovod container image to a running multi-node training job."""

__version__ = "0.1.0"
