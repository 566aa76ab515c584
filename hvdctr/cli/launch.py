"""hvdctr launch"""

import os
import re
import shlex
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import typer

from hvdctr.cli import flags, options
from hvdctr.cli.flags import Flag
from hvdctr.core.errors import UsageError

if TYPE_CHECKING:
    from hvdctr.cluster.hosts import Host
    from hvdctr.launch.request import Job

UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}
FLAGS = (
    Flag("ranks", "-np -n --num-proc", "N", "How many ranks. Default: one for each slot."),
    Flag("hosts", "-H --hosts -host --host", "HOSTS", "Hosts and slots, as in a:4,b:4. Default: this machine."),
    Flag("port", "-p --port --ssh-port", "PORT", f"The workers' ssh port. Default: {options.DEFAULT_PORT}."),
    Flag("env", "-x --env", "NAME[=VALUE]", "Give the ranks a variable."),
    Flag("workdir", "--workdir -wdir --wdir", "FOLDER", "Where ranks run. Default: the current folder."),
    Flag("runtime", "--runtime", "NAME", "none: run mpirun in the container that we are in. Default: auto."),
    Flag("identity", "-i --ssh-identity-file", "FILE", "Log in to the workers with this key."),
    Flag("ssh_dir", "--ssh-dir", "FOLDER", "Use the keys in this folder, often a shared one."),
    Flag("ssh_config", "--ssh-config", "FILE", "Use this in place of ~/.ssh/config."),
    Flag("timeout", "--start-timeout", "SECONDS", "How long a login may take. Default: 30."),
    Flag("verbose", "--verbose", "", "Show the chosen network and mpirun's command line."),
    Flag("dry_run", "--dry-run", "", "Print the plan, and touch no host."),
    Flag("json", "--json", "", "With --dry-run: print the plan as JSON."),
    Flag("help", "-h --help", "", "Show this message and exit."),
)
# Bare, these mean the container's own values, which every rank has anyway.
_CONTAINER_VARIABLES = ("PATH", "LD_LIBRARY_PATH")


def launch(context: typer.Context) -> None:
    """Run a command as an MPI job on workers that are up."""
    given = flags.parse(FLAGS, context.args)
    if "help" in given:
        return print(
            f"Usage: hvdctr launch [OPTIONS] COMMAND...\n\n  {launch.__doc__}\n\nOptions:\n{flags.help_text(FLAGS)}"
        )

    from hvdctr.cluster import keys
    from hvdctr.cluster.fleet import Fleet
    from hvdctr.cluster.login import Worker
    from hvdctr.cluster.ssh import Ssh
    from hvdctr.launch import layout
    from hvdctr.launch.run import run

    job = _job(given)
    hosts = _hosts(given, job)
    port = given.number("port", 65535) or options.DEFAULT_PORT
    in_place = _in_place(given, hosts[0])
    ssh = Ssh(_path(given, "ssh_config"), given.number("timeout", 86400) or Ssh.timeout)
    if "dry_run" in given:
        return _print_plan(job, hosts, port, in_place, "json" in given)
    if "json" in given:
        raise UsageError("a job's output is not JSON", "use --json together with --dry-run")
    if all(host.slots for host in hosts):  # then too high an -np can be refused before any login
        layout.place([(host.label, host.slots or 0) for host in hosts], job.ranks)
    with Fleet(ssh) as fleet:
        workers = [Worker(host, port) for host in hosts]
        status = run(
            fleet, job, workers, lambda: keys.for_login(_path(given, "ssh_dir"), _path(given, "identity")), in_place
        )
    raise typer.Exit(status)


def _path(given: flags.Parsed, key: str) -> Path | None:
    text = given.text(key)
    return Path(os.path.expanduser(text)) if text else None


def _job(given: flags.Parsed) -> "Job":
    from hvdctr.launch.request import Job, family_variables

    if not given.command or not given.command[0]:
        raise UsageError("there is no command to run", "put it last, as in: hvdctr launch -H a:2,b:2 python train.py")
    if "hosts" in given and re.fullmatch(r",?[\w.@\[\]-]+:\d+(,.*)?", given.command[0]):
        hosts = ",".join(part.strip(",") for part in (*given.all("hosts"), given.command[0]))
        raise UsageError(f"{given.command[0]!r} stands where the command should", f"join hosts with commas: -H {hosts}")
    named = options.variables(entry for entry in given.all("env") if entry not in _CONTAINER_VARIABLES)
    return Job(
        command=given.command,
        ranks=given.number("ranks", 1_000_000),
        env=family_variables(os.environ) | named,
        folder=options.current_folder(),
        workdir=options.container_path(given.text("workdir")),
        verbose="verbose" in given,
    )


def _hosts(given: flags.Parsed, job: "Job") -> list["Host"]:
    from hvdctr.cluster import hosts

    if "hosts" in given:
        return hosts.parse(",".join(given.all("hosts")))
    return hosts.merged([replace(hosts.LOCAL, slots=job.ranks)])


def _in_place(given: flags.Parsed, first: "Host") -> bool:
    from hvdctr.node.facts import in_container

    runtime, known = given.text("runtime") or "auto", get_args(options.RuntimeName)
    if runtime not in known:
        raise UsageError(f"there is no runtime {runtime!r}", f"choose one of: {', '.join(known)}")
    if runtime == "auto":
        return in_container() and bool(shutil.which("mpirun")) and first.resolves_here()
    return runtime == "none"


def _print_plan(job: "Job", hosts: list["Host"], port: int, in_place: bool, as_json: bool) -> None:
    from hvdctr.launch import layout

    # A host without slots has one for each GPU, which only it can tell. Here it gets an even share of -np.
    unknown = [host for host in hosts if host.slots is None]
    left = (job.ranks or 0) - sum(host.slots or 0 for host in hosts)
    share = max(-(-left // len(unknown)), 1) if unknown else 0
    placements = layout.place([(host.label, host.slots or share) for host in hosts], job.ranks)
    layout.warn_of_idle(placements)
    fields = {"port": port, "in_place": in_place, "workdir": job.workdir or job.folder, "env": list(job.env)}
    if as_json:
        return options.print_json({"hosts": [asdict(each) for each in placements], "command": job.command, **fields})
    rows = [f"{each.host}: {each.slots} slots, ranks {' '.join(map(str, each.ranks)) or 'none'}" for each in placements]
    return options.print_fields({"hosts": rows, "command": shlex.join(job.command), **fields}, as_json=False)
