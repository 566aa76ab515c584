"""Jobs on Kubernetes. Only `api` and what imports it need the official client."""
