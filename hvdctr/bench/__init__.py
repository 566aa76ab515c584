"""Runs the bundled workloads and reports on them."""
