"""hvdctr list, get, logs, stop, delete, tensorboard and dashboard"""

import shlex
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hvdctr.cli import completion, options
from hvdctr.core import report
from hvdctr.core.errors import HostErrors, HvdctrError
from hvdctr.workloads.reports.wording import numbered

if TYPE_CHECKING:
    from hvdctr.jobs.records import Record
    from hvdctr.jobs.schedulers.base import Instance, Scheduler, Status

Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.", autocompletion=completion.jobs)]
LocalPort = Annotated[
    int, typer.Option("--port", min=0, max=65535, metavar="PORT", help="On this machine. Default: any.")
]


def _job(name: str) -> tuple["Record", "Scheduler[Any]"]:
    from hvdctr.jobs import records, schedulers

    record = records.load(name)
    return record, schedulers.of(record)


def _age(since: float) -> str:
    return _span(max(time.time() - since, 0))


def _span(seconds: float) -> str:
    unit, length = next((each for each in (("d", 86400), ("h", 3600), ("m", 60)) if seconds >= 2 * each[1]), ("s", 1))
    return f"{seconds // length:.0f}{unit}"


def _waiting(status: "Status") -> str:
    known = [each.waiting.bytes for each in status.results if each.waiting]
    if known:
        return f"{report.size_text(sum(known))} waiting"
    return "maybe waiting" if status.results else "-"


def list_jobs(as_json: options.Json = False) -> None:
    """List the jobs that have a name, or results waiting."""
    from hvdctr.jobs.schedulers import describe_all

    found = describe_all()
    rows = [["NAME", "STATUS", "ON", "AGE", "WORKERS", "RESULTS", "COMMAND"]]
    for status, job in ((each, each.record) for each in found):
        workers, command = str(len(job.hosts) or "-"), shlex.join(job.command)[:60]
        rows.append([job.name, job.state, job.backend, _age(job.created), workers, _waiting(status), command])
    if not any(each.results for each in found):
        rows = [[*row[:-2], row[-1]] for row in rows]
    options.print_result({"jobs": [each.as_json() for each in found]}, options.table_lines(rows[0], rows[1:]), as_json)


def get(name: Name, as_json: options.Json = False) -> None:
    """Show a job's status, and where it runs."""
    from hvdctr.cluster.results import summary
    from hvdctr.jobs import schedulers
    from hvdctr.remote.monitor import restarts

    status = schedulers.describe(_job(name)[0])
    job = status.record
    fields = {"name": name, "status": job.state, "reason": status.reason, "exit_status": job.exit_status}
    fields |= {"error": job.error, "age": _age(job.created), "on": f"{job.backend} {job.scheduler_id or ''}".strip()}
    fields |= {"command": shlex.join(job.command), "image": job.image, "digest": job.digest, "commit": job.commit}
    results = [*map(summary.host_line, status.results), f"fetch them with: hvdctr collect {name}"]
    shown = fields | {"tensorboard": job.tensorboard, "results": results if status.results else None}
    hang = schedulers.of(job).hang(job) if job.state == "running" else ""
    attempts = restarts.described(schedulers.of(job).attempts(job))
    lines = [*options.field_lines(shown), *_instance_lines(status.instances)]
    lines += [*_attempt_lines(attempts, job.state), *(["", hang] if hang else [])]
    options.print_result(status.as_json() | {"hang": hang or None, "attempts": attempts}, lines, as_json)


def _instance_lines(instances: Sequence["Instance"]) -> list[str]:
    rows = [["INSTANCE", "ROLE", "STATUS", "NODE", "RANKS", "PORT"]]
    for each in instances:
        ranks = numbered(each.ranks).partition(" ")[2]
        rows.append([each.name, each.role, each.status, each.node or "-", ranks or "-", str(each.port or "-")])
    if not any(each.port for each in instances):
        rows = [row[:-1] for row in rows]
    return ["", *options.table_lines(rows[0], rows[1:])] if instances else []


def _attempt_lines(attempts: list[dict[str, Any]], state: str) -> list[str]:
    """None for a job that has had only one, and is not about to have another."""
    from hvdctr.jobs.records import ENDED

    if len(attempts) < 2 and (state in ENDED or not any(each["cause"] for each in attempts)):
        return []
    rows = []
    for each in attempts:
        began, hosts = time.strftime("%b %d %H:%M:%S", time.localtime(each["started"])), each["hosts"]
        ran = _span((each["ended"] or time.time()) - each["started"]) if each["ended"] or state not in ENDED else "-"
        end = each["cause"] or ("succeeded" if each["ended"] else state)
        listed = ",".join(hosts) if len(hosts) <= 4 else f"{len(hosts)} hosts"
        rows.append((str(each["number"]), began, ran, listed, _lost(each["lost_seconds"]), report.printable(end)))
    table = options.table_lines(("ATTEMPT", "STARTED", "RAN", "HOSTS", "LOST", "END"), rows)
    return ["", *table, f"time lost: {_lost(sum(each['lost_seconds'] for each in attempts))}, and work not yet saved"]


def _lost(seconds: float) -> str:
    return _span(seconds) if seconds >= 10 else f"{seconds:.1f}s" if seconds else "-"


def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until the job ends.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this rank's lines.")] = None,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="Start with the last N lines.")] = None,
) -> None:
    """Print a job's output."""
    record, scheduler = _job(name)
    for chunk in scheduler.logs(record, rank, tail, follow):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def stop(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Default: your only job.", autocompletion=completion.jobs)
    ] = None,
    dry_run: options.DryRun = False,
) -> None:
    """End a job, and keep its record, log and results."""
    from hvdctr.jobs import stopping

    name = name or stopping.the_only_job()
    if state := stopping.ended_state(name):
        report.note(f"{name} has ended already: its status is {state}")
    elif dry_run:
        print(f"would stop {name}")
    else:
        stopping.stop(name)
        print(f"stopped {name}")


def delete(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="The jobs' names.", autocompletion=completion.jobs)
    ],
    force: Annotated[
        bool, typer.Option("--force", help="Even if the job cannot be reached, or has results that were not collected.")
    ] = False,
    dry_run: options.DryRun = False,
) -> None:
    """End jobs, and remove their records and logs."""
    from hvdctr.cluster.results import summary
    from hvdctr.jobs import results, schedulers

    failures = []
    for record, scheduler in [_job(name) for name in dict.fromkeys(names)]:
        if dry_run and (hosts := schedulers.waiting_results(record)):
            verb = "delete" if force else "keep"
            print(f"would {verb} {record.name}, with its results: {summary.total(hosts)}")
        elif dry_run:
            print(f"would delete {record.name}")
        else:
            try:
                _stop(record, scheduler, force)
                results.release(record, force)
            except HvdctrError as error:
                failures.append(error)
                continue
            record.remove()
            print(f"deleted {record.name}")
    if failures:
        raise HostErrors(failures)


def _stop(record: "Record", scheduler: "Scheduler[Any]", force: bool) -> None:
    try:
        scheduler.discard(record)
    except HvdctrError as error:
        if not force:
            fix = f"{error.fix}; --force removes the record regardless"
            raise HvdctrError(str(error), fix, record.name, error.detail) from None
        report.warn(f"{record.name} may still run: {error}")


def tensorboard(
    name: Name,
    logdir: Annotated[str | None, typer.Option(metavar="FOLDER", help="For a new one. Default: the job's.")] = None,
    port: LocalPort = 0,
) -> None:
    """Reach a job's TensorBoard, or start one."""
    record, scheduler = _job(name)
    scheduler.tensorboard(record, logdir, port)


def dashboard(port: LocalPort = 0) -> None:
    """Serve a web page with the jobs and their logs."""
    _serve(port, "")


def logviewer(name: Name, port: LocalPort = 0) -> None:
    """Serve the dashboard, opened at one job."""
    _serve(port, f"#{_job(name)[0].name}")


def _serve(port: int, fragment: str) -> None:
    from hvdctr.jobs.dashboard.server import Dashboard

    with Dashboard(port) as server:
        print(server.url + fragment, flush=True)
        forward = f"ssh -L {server.server_port}:127.0.0.1:{server.server_port}"
        report.note(f"Ctrl-C ends it. From another machine, log in to this one with `{forward}`.")
        server.serve_forever()
