"""The programs that start a job's ranks."""
