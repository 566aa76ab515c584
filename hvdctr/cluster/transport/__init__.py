"""How the controller reaches a host, and its connection to the agent there."""
