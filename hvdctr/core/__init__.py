"""Errors, messages, signals, threads, programs and files: what every other package needs."""
