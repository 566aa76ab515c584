"""Errors, messages and files: what every other package needs."""
