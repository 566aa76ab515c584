"""Workers: containers that run sshd on a host's network."""
