"""Reaching into a running job: how it is found, and what a client may ask of its controller."""
