"""Writing squashfs images."""
