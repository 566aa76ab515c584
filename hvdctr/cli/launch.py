"""hvdctr launch"""

import contextlib
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from hvdctr import __version__
from hvdctr.core.errors import UsageError
from hvdctr.settings import flags
from hvdctr.settings.launch_flags import launch_help

if TYPE_CHECKING:
    from hvdctr.launch.execute import Running
    from hvdctr.launch.plan import Plan
    from hvdctr.launch.spec import JobSpec

Run = Callable[..., object]  # takes a JobSpec, and what to call once the job has started


def launch(words: Sequence[str]) -> None:
    """Run a command on every rank: on workers that are up, or on its own with --image or --runtime host."""
    from hvdctr.settings import mpirun_flags

    given = mpirun_flags.parse(words)
    if "help" in given:
        print(f"Usage: hvdctr launch [OPTIONS] COMMAND...\n\n  {launch.__doc__}\n\n{launch_help()}")
    else:
        carry_out(given)


def carry_out(given: flags.Parsed, is_rerun: bool = False) -> None:
    """A launch, or a benchmark. A rerun's changes are kept only if it starts, so that a mistyped one does not stick."""
    if "version" in given:
        print(f"hvdctr {__version__}")
        return
    from hvdctr.cli import unread_input
    from hvdctr.launch import lifecycle, planning
    from hvdctr.launch.output import supervisor
    from hvdctr.settings import launch_settings, layering

    typed = layering.with_usual_job_file(given)
    given = layering.with_files(typed)
    job = lifecycle.located(launch_settings.read(given))
    job = replace(job, terminal=sys.stdout.isatty() and not job.detach)
    run: Run = lifecycle.launch
    if job.bench:
        from hvdctr.bench import run as bench

        run = bench.launch
    if "dry-run" in given:
        job = replace(job, hosts=tuple(lifecycle.with_primary(job, job.hosts)))
        _print_plan(planning.for_dry_run(job), given)
    elif "json" in given and not job.bench:
        raise UsageError("a job's output is not JSON", "use --json together with --dry-run")
    elif job.name is None:
        if "check-build" not in given and job.command != ("sleep", "infinity"):  # which `hvdctr tensorboard` runs
            run = _remembering(run, typed, None, is_rerun)
        supervisor.split(with_input=job.forwards_input)
        with unread_input.mentioned(job):
            run(job)
    else:
        _run_with_record(run, job, typed, launch_settings.flags_to_get_back_in(given), is_rerun)


def _run_with_record(run: Run, job: "JobSpec", typed: flags.Parsed, again: list[str], is_rerun: bool) -> None:
    from hvdctr.cli import unread_input
    from hvdctr.jobs import reuse
    from hvdctr.jobs.schedulers import ssh, supervised

    record = supervised.new_record(job, "ssh", again)
    job = replace(job, name=record.name, attempts_file=None if job.bench else record.attempts_file)
    with contextlib.ExitStack() as during:
        if ssh.is_submitted(record.name):
            from hvdctr.jobs.schedulers.slurm import requeue

            job, run = replace(job, forwards_input=False), partial(requeue.run_or_requeue, run)
        else:
            during.enter_context(reuse.name_freed(record.name))
            run = _remembering(run, typed, record.name, is_rerun)
        during.enter_context(unread_input.mentioned(job))
        ssh.Ssh().submit(ssh.Request(record, partial(run, job), job.detach, job.forwards_input))


def _remembering(run: Run, typed: flags.Parsed, name: str | None, once_started: bool) -> Run:
    if not once_started:
        remember("launch", typed, name)
        return run

    def run_and_remember(job: "JobSpec", started: Callable[["Running"], None] = lambda _: None) -> object:
        def has_started(running: "Running") -> None:
            remember("launch", typed, name)
            started(running)

        return run(job, has_started)

    return run_and_remember


def remember(verb: str, typed: flags.Parsed, name: str | None) -> None:
    """Keep a job's command line for `hvdctr rerun`."""
    from hvdctr.jobs import history
    from hvdctr.settings import values

    settings = {key: [[use.name, *use.values] for use in uses] for key, uses in typed.given.items()}
    history.save(history.Line(verb, values.current_folder(), settings, list(typed.command), name))


def _print_plan(plan: "Plan", given: flags.Parsed) -> None:
    """Of the variables, only the names: their values may be secrets."""
    from hvdctr.cli import options
    from hvdctr.settings import layering

    job, own, primary = plan.job, plan.job.own_workers, plan.hosts[0]
    placements = [each.placement for each in plan.topology.hosts if each.placement.slots] + list(plan.topology.idle)
    argv = primary.start.argv if primary.start else ()
    fields: dict[str, object] = {"hosts": [asdict(each) for each in placements], "command": job.command}
    fields |= {"port": job.port or None, "in_place": job.in_place, "workdir": primary.host.workdir}
    fields |= {"launcher": job.launcher, "gloo": job.gloo}
    fields |= {"elastic": bool(job.elastic), "discovery_script": job.elastic and job.elastic.script}
    fields |= {"env": list(job.env), "mca": [f"{key}={value}" for key, value in job.mca.items()]}
    fields |= {"image": own and own.image, "mounts": [str(each) for each in own.options.mounts] if own else []}
    if own and own.packages:
        fields |= {"pip": list(own.packages.specs), "requirements": list(own.packages.files)}
    fields |= {"max_restarts": job.max_restarts or None, "spares": [each.label for each in job.spares]}
    fields["network"] = plan.topology.subnet
    fields["added_env"] = [name for name in primary.variables if name not in job.env]
    rows = [f"{each.host}: {each.slots} slots, ranks {' '.join(map(str, each.ranks)) or 'none'}" for each in placements]
    runs = [f"{each.host.placement.host}: {shlex.join(each.start.argv)}" for each in plan.hosts if each.start]
    fields |= {"runtime": job.runtime}
    shown = fields | {"hosts": rows, "command": shlex.join(job.command), "runs": runs}
    if layering.names_files(given):
        shown["settings"] = given.origin_lines()
    options.print_result(
        fields | {"argv": argv, "origins": given.origins()}, options.field_lines(shown), "json" in given
    )
