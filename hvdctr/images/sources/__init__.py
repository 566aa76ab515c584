"""Where images come from: registries, the Docker daemon and files."""
