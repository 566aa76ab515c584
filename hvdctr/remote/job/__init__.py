"""The operations of an agent that runs in a worker."""
