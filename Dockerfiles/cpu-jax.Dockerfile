# JAX 0.10 for CPUs, without MPI or sshd
# Rendered from cpu-jax.yaml by `hvdctr build --print-dockerfile`. Edit the recipe, not this file.
FROM debian:bookworm

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python-is-python3 python3-pip \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/* \
 && rm -f /etc/ssh/ssh_host_*

RUN PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore python3 -m pip install --no-cache-dir jax==0.10.2

ENV PIP_BREAK_SYSTEM_PACKAGES="1"
