"""hvdctr launch --name and --detach"""

import os
import sys
from collections.abc import Callable
from dataclasses import replace

from hvdctr.core import report
from hvdctr.jobs import records
from hvdctr.jobs.records import Record
from hvdctr.jobs.schedulers import supervised
from hvdctr.launch import lifecycle
from hvdctr.launch.output import supervisor
from hvdctr.launch.spec import Launch, Running
from hvdctr.settings import flags
from hvdctr.settings.flags import Parsed
from hvdctr.settings.launch_flags import FLAGS

_TO_GET_BACK_IN = ("image", "runtime", "mount", "workdir", "ssh-config", "ssh-dir", "ssh-identity-file", "port-range")


def new_record(given: Parsed, asked: Launch, backend: str) -> Record:
    """Its details are what `hvdctr tensorboard` needs in order to see the same files again."""
    job, own = asked.job, asked.own_workers
    keys = _TO_GET_BACK_IN if own else (*_TO_GET_BACK_IN, "port")
    again = [word for words in flags.written_out(given, [each for each in FLAGS if each.key in keys]) for word in words]
    return Record(
        name=records.checked_name(given.text("name") or records.new_name(job.title)),
        backend=backend,
        command=list(job.command),
        image=own.image if own else None,
        workdir=job.folder,
        logdir=job.logdir,
        details={"again": again, "files_are_here": bool(own and (own.sync or asked.ssh.allocation))},
    )


def launch(given: Parsed, asked: Launch, run: Callable[..., object] = lifecycle.launch) -> None:
    record = new_record(given, asked, "ssh")
    submitted = os.environ.get("SLURM_JOB_NAME") == record.name and records.exists(record.name)
    submitted = submitted and records.load(record.name).backend == "slurm"
    record = replace(records.load(record.name), details=record.details) if submitted else records.create(record)
    logged_by_slurm = submitted and os.path.exists(record.log) and os.path.samestat(os.fstat(1), record.log.stat())
    boss = supervisor.split(None if logged_by_slurm else record.log)
    has_started = False
    try:
        with supervised.recording(record) as note_start:

            def started(running: Running) -> None:
                nonlocal has_started
                has_started = True
                note_start(running)
                if given.switch("detach"):
                    report.note(f"{record.name} runs; `hvdctr logs -f {record.name}` follows it")
                    sys.stdout.flush()
                    boss.detach(f"{record.name}\n")

            run(asked, started)
    finally:
        if not has_started and not submitted:  # the user has seen why, and will want the name again
            record.remove()
