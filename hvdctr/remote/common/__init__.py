"""What the agent's operations, the pods and the controller all use."""
