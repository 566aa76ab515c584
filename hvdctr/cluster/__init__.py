"""Hosts, and what we keep on them: connections, keys, images and workers."""
