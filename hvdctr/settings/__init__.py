"""Flags, job files and `api` keywords, all of which lead to a JobSpec."""
