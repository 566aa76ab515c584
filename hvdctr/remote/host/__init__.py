"""The operations of an agent that runs on a host, outside any container."""
