"""hvdctr launch"""

import shlex
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from hvdctr import __version__
from hvdctr.cli import options
from hvdctr.core.errors import UsageError
from hvdctr.settings import flags
from hvdctr.settings.launch_flags import FLAGS

if TYPE_CHECKING:
    from hvdctr.launch.spec import Launch


def launch(context: typer.Context) -> None:
    """Run a command as an MPI job: on workers that are up, or with --image on workers of its own."""
    given = flags.parse(FLAGS, context.args)
    if "help" in given:
        return print(f"Usage: hvdctr launch [OPTIONS] COMMAND...\n\n  {launch.__doc__}\n{flags.help_text(FLAGS)}")
    return carry_out(given)


def carry_out(given: flags.Parsed) -> None:
    """A launch, or a benchmark."""
    if "version" in given:
        return print(f"hvdctr {__version__}")

    from hvdctr.launch import lifecycle
    from hvdctr.launch.output import supervisor
    from hvdctr.settings import launch_settings

    given = launch_settings.with_files(given)
    asked = launch_settings.read(given)
    if "dry-run" in given:
        return _print_plan(asked, "json" in given)
    run: Callable[..., object] = lifecycle.launch
    if asked.job.bench:
        from hvdctr.bench.run import launch as run
    elif "json" in given:
        raise UsageError("a job's output is not JSON", "use --json together with --dry-run")
    if "name" in given or given.switch("detach"):
        from hvdctr.jobs.schedulers import ssh

        return ssh.launch(given, asked, run)
    supervisor.split()
    run(asked)
    return None


def _print_plan(asked: "Launch", as_json: bool) -> None:
    from hvdctr.launch import placement

    job, own = asked.job, asked.own_workers
    # A host without slots has one for each GPU, which only it can tell. Here it gets an even share of -np.
    unknown = [host for host in asked.hosts if host.slots is None]
    left = (job.ranks or 0) - sum(host.slots or 0 for host in asked.hosts)
    share = -(-left // len(unknown)) if unknown else 0
    slots = [(host.label, host.slots or max(share, host.slots_without_gpus)) for host in asked.hosts]
    placements = placement.place(slots, job.ranks, job.map_by) if slots else []
    placement.warn_of_idle(placements, job)
    fields: dict[str, object] = {"port": asked.port or None, "in_place": asked.in_place}
    fields |= {"workdir": job.workdir or job.folder, "launcher": job.launcher, "gloo": job.gloo}
    fields |= {"elastic": bool(job.elastic), "discovery_script": job.elastic and job.elastic.script}
    fields |= {"env": list(job.env), "mca": [f"{key}={value}" for key, value in job.mca.items()]}
    fields |= {"image": own and own.image, "mounts": [str(each) for each in own.options.mounts] if own else []}
    if as_json:
        return options.print_json({"hosts": [asdict(each) for each in placements], "command": job.command, **fields})
    rows = [f"{each.host}: {each.slots} slots, ranks {' '.join(map(str, each.ranks)) or 'none'}" for each in placements]
    return options.print_fields({"hosts": rows, "command": shlex.join(job.command), **fields}, as_json=False)
