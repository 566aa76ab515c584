"""An elastic job's host discovery script. It runs on the controller's machine, where the user has it."""

import os
import shlex
import subprocess
import time
from dataclasses import replace

from hvdctr.cluster import hostfiles
from hvdctr.cluster.hosts import Host
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.spec import Elastic

POLL_SECONDS = 1.0
_SCRIPT_SECONDS = 60
_FIX = "it must be executable, print a line such as a:4 for each host, and exit with 0"


def discover(script: str, slots: int | None) -> list[Host]:
    """Run the script, and return the hosts that it prints. As for horovodrun, arguments may follow its name."""
    try:
        program, *arguments = [os.path.abspath(script)] if os.path.isfile(script) else shlex.split(script) or [script]
        argv = [os.path.expanduser(program), *arguments]
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SCRIPT_SECONDS, start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise HvdctrError(f"{script} cannot be run: {getattr(error, 'strerror', error)}", _FIX) from None
    except subprocess.TimeoutExpired:
        raise HvdctrError(f"{script} did not end within {_SCRIPT_SECONDS} s", _FIX) from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-2000:]
        raise HvdctrError(f"{script} exited with status {done.returncode}", _FIX, detail=said)
    origin = f"the output of {script}"
    lines = done.stdout.decode("utf-8-sig", "replace").splitlines()
    listed = hostfiles.parse(list(dict.fromkeys(lines)), origin)
    return [replace(host, slots=host.slots or slots) for host in listed]


def first_hosts(elastic: Elastic, ranks: int | None, least_hosts: int) -> list[Host]:
    """Wait until the script names enough hosts. One without slots may have any number of GPUs."""
    assert elastic.script
    deadline, wanted, told = time.monotonic() + elastic.timeout, ranks or elastic.least or 1, False
    while True:
        found = discover(elastic.script, elastic.slots_per_host)
        slots = sum(host.slots or wanted for host in found)
        if len(found) >= least_hosts and slots >= wanted:
            return found
        lack = f"{wanted} slots" if slots < wanted else "a second host, by which to choose the network"
        if time.monotonic() > deadline:
            fix = "raise --elastic-timeout, or " + ("lower -np" if slots < wanted else "give --network-interfaces")
            raise HvdctrError(f"within {elastic.timeout} s, {elastic.script} has not named {lack}", fix)
        if not told:
            report.note(f"waiting for {elastic.script} to name {lack}")
        told = True
        time.sleep(POLL_SECONDS)
