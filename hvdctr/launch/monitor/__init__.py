"""Watching a running job's hosts."""
