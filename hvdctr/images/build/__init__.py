"""Building images from recipes and Dockerfiles."""
