"""Run Horovod, PyTorch, JAX and TensorFlow jobs on ssh hosts, Slurm or Kubernetes."""

__version__ = "0.2.0"
