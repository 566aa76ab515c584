version: 1
description: JAX 0.10 for CPUs, without MPI or sshd
base: debian:bookworm
bootstrap: bookworm
steps:
  - apt: [ca-certificates, python-is-python3, python3-pip]
  - pip: [jax==0.10.2]
  # Debian's pip would otherwise refuse to install anything in a job.
  - env: {PIP_BREAK_SYSTEM_PACKAGES: 1}
