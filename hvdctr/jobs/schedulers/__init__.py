"""What runs named jobs: our own supervisor, Slurm or Kubernetes."""
