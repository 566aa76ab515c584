version: 1
description: TensorFlow 2.15 and Horovod 0.28.1 for CPUs, with Open MPI, Gloo and sshd
base: debian:bookworm
bootstrap: bookworm
steps:
  - apt:
      - ca-certificates
      - cmake
      - g++
      - libopenmpi-dev
      - make
      - openmpi-bin
      - openssh-client
      - openssh-server
      - python-is-python3
      - python3-dev
      - python3-pip
  # 2.15 is the last TensorFlow before Keras 3, which Horovod does not support.
  - pip: [tensorflow-cpu==2.15.1, wheel]
  - pip:
      packages: [horovod==0.28.1]
      options: [--no-build-isolation] # it compiles against the installed TensorFlow
      env:
        HOROVOD_WITH_TENSORFLOW: 1
        HOROVOD_WITH_MPI: 1
        HOROVOD_WITH_GLOO: 1
        HOROVOD_WITHOUT_PYTORCH: 1
        HOROVOD_WITHOUT_MXNET: 1
  # Debian's pip would otherwise refuse to install anything in a job.
  - env: {PIP_BREAK_SYSTEM_PACKAGES: 1}
