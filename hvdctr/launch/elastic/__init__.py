"""Elastic jobs, whose hosts come and go."""
