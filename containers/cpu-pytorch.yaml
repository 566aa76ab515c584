version: 1
description: PyTorch 2.13 for CPUs, from conda-forge, without MPI or sshd
base: debian:bookworm
bootstrap: bookworm
steps:
  - apt: [ca-certificates, python3-venv]
  # PyPI's build for Linux needs 3 GB of CUDA libraries. py-rattler installs conda packages, and is not kept.
  - run: |
      python3 -m venv /tmp/installer
      /tmp/installer/bin/pip install --no-cache-dir py-rattler==0.30.0
      cat >/tmp/installer/install.py <<'END'
      import asyncio, os, rattler
      async def main():
          wanted = ["python 3.12.*", "pytorch 2.13.* cpu_generic*", "numpy", "pip"]
          records = await rattler.solve(["conda-forge"], wanted, virtual_packages=rattler.VirtualPackage.detect())
          await rattler.install(records, "/opt/conda", show_progress=False)
      asyncio.run(main())
      os._exit(0)  # rattler's threads can abort a Python that shuts down: PyO3/pyo3-async-runtimes#40
      END
      HOME=/tmp/installer /tmp/installer/bin/python /tmp/installer/install.py
      rm -rf /tmp/installer
  - env: {PATH: "/opt/conda/bin:$PATH"}
