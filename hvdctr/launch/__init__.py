"""Turns running workers and a command into an MPI job."""
