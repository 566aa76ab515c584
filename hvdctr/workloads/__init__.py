"""Programs that run inside the image. Each is sent as one file, and keeps to Python 3.6."""
