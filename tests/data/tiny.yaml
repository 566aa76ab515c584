version: 1
description: Python with pip, Open MPI and OpenSSH, for the tests in which TensorFlow is not the point
bootstrap: bookworm
steps:
  - apt: [openmpi-bin, openssh-client, openssh-server, python-is-python3, python3-pip]
  # Every host of every test cluster unpacks this image, and nothing reads these.
  - run: rm -rf /usr/share/doc/* /usr/share/info/* /usr/share/locale/* /usr/share/man/* /usr/share/zoneinfo/*
