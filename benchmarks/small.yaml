version: 1
description: Python and Open MPI alone
bootstrap: bookworm
steps:
  - apt: [openmpi-bin, openssh-server, python3]
