version: 1
description: Every kind of step
parameters:
  tag: 24.10-tf2-py3
base: nvcr.io/nvidia/tensorflow:${tag}
bootstrap: bookworm
steps:
  - apt: [openssh-server]
  - pip: [pandas==2.2.3]
  - pip: {packages: [horovod], options: [--no-build-isolation], env: {HOROVOD_WITH_MPI: 1}}
  - copy: {from: tools, to: /opt/tools}
  - env: {PATH: /opt/tools:$PATH}
  - run: make -C /opt/tools
