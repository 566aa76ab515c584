"""Bringing back what a job wrote on its hosts. The other end is hvdctr.remote.host.results."""
