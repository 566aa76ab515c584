"""Jobs that have a name: their records, the schedulers that run them, and the dashboard."""
