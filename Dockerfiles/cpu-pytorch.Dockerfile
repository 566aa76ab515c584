# PyTorch 2.13 for CPUs, from conda-forge, without MPI or sshd
# Rendered from cpu-pytorch.yaml by `hvdctr build --print-dockerfile`. Edit the recipe, not this file.
FROM debian:bookworm

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3-venv \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/* \
 && rm -f /etc/ssh/ssh_host_*

RUN ["/bin/sh", "-ec", "python3 -m venv /tmp/installer\n/tmp/installer/bin/pip install --no-cache-dir py-rattler==0.30.0\ncat >/tmp/installer/install.py <<'END'\nimport asyncio, os, rattler\nasync def main():\n    wanted = [\"python 3.12.*\", \"pytorch 2.13.* cpu_generic*\", \"numpy\", \"pip\"]\n    records = await rattler.solve([\"conda-forge\"], wanted, virtual_packages=rattler.VirtualPackage.detect())\n    await rattler.install(records, \"/opt/conda\", show_progress=False)\nasyncio.run(main())\nos._exit(0)  # rattler's threads can abort a Python that shuts down: PyO3/pyo3-async-runtimes#40\nEND\nHOME=/tmp/installer /tmp/installer/bin/python /tmp/installer/install.py\nrm -rf /tmp/installer"]

ENV PATH="/opt/conda/bin:$PATH"
