"""From the ranks' notes to figures and findings. Pure Python, since on Kubernetes a pod makes the report."""
