"""Reading and unpacking squashfs images."""
