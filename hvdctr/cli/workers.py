"""hvdctr start-worker and stop-worker"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from hvdctr import runtimes
from hvdctr.cli import completion, options
from hvdctr.core import report
from hvdctr.settings import values

if TYPE_CHECKING:
    from hvdctr.cluster.workers.starter import Started


def start_worker(
    port: options.Port = values.DEFAULT_PORT,
    image: Annotated[
        str | None,
        typer.Option(
            metavar="IMAGE",
            help="A .sqsh file, a stored image, a recipe or a source. Default: the only one.",
            autocompletion=completion.images,
        ),
    ] = None,
    hosts: options.Hosts = None,
    runtime: options.Runtime = "auto",
    mount: Annotated[list[str] | None, typer.Option(metavar="SRC[:DST[:ro]]", help="Mount a path of the host.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="Set a variable in the worker.")] = None,
    workdir: Annotated[str | None, typer.Option(metavar="FOLDER", help="Default: the current folder.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, metavar="COUNT", help="How many GPUs. Default: all.")] = None,
    gpu_ids: Annotated[str | None, typer.Option(metavar="IDS", help="Which GPUs, as in 0,3.")] = None,
    foreground: Annotated[bool, typer.Option("--foreground", help="Show sshd's log, and stop on Ctrl-C.")] = False,
    start_timeout: Annotated[
        int, typer.Option(min=1, max=86400, metavar="SECONDS", help="How long a start may take.")
    ] = 30,
    ssh_dir: options.SshDir = None,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Start a container with sshd on the host's network, and return once it accepts a login."""
    from hvdctr.cluster import keys
    from hvdctr.cluster.fleet import Fleet
    from hvdctr.cluster.hosts import LOCAL, parse
    from hvdctr.cluster.transport.base import ConnectOptions
    from hvdctr.cluster.workers.starter import Starter
    from hvdctr.images import resolve
    from hvdctr.remote.common import facts
    from hvdctr.runtimes.base import Mount
    from hvdctr.settings.launch_settings import worker_options

    targets = [LOCAL] if hosts is None else parse(hosts)
    all_here = all(host.is_local for host in targets)
    if runtime == runtimes.AUTO and not image and all_here and facts.in_container() and facts.find_program("sshd"):
        runtime = runtimes.IN_PLACE
        report.note(f"this is a container, so sshd runs in it (--runtime {runtime})")
    mounts = [Mount.parse(each) for each in mount or []]
    wanted = worker_options(runtime, image, mounts, env or [], workdir, gpus, gpu_ids)
    image = (image or resolve.default_name()) if runtimes.starts_image(runtime) else None
    if dry_run:
        fields = {"hosts": [host.label for host in targets], "port": port, "image": image, "runtime": runtime}
        fields |= {"mounts": [str(each) for each in wanted.mounts], "env": list(wanted.env)}
        return options.print_fields(fields | {"workdir": wanted.workdir or wanted.folder}, as_json)
    with Fleet(ConnectOptions(ssh_config, start_timeout)) as fleet:
        starter = Starter(fleet, resolve.resolve(image) if image else None, keys.ensure(ssh_dir), wanted, foreground)
        started = starter.start_all(targets, port)
        _print_started(started, as_json)
        if foreground:
            _follow(started)
    return None


def _print_started(started: Sequence["Started"], as_json: bool) -> None:
    rows = [
        {"host": each.worker.host.label, "port": each.worker.port, "runtime": each.runtime, "started": each.fresh}
        for each in started
    ]
    if as_json:
        options.print_json({"workers": rows})
    for row in [] if as_json else rows:
        state = "ready" if row["started"] else "already running"
        print(f"{row['host']}: worker {state} on port {row['port']} ({row['runtime']})")
    sys.stdout.flush()


def _follow(started: Sequence["Started"]) -> None:
    from hvdctr.core.parallel import run_all
    from hvdctr.remote.host import workers

    def follow(each: "Started") -> None:
        def show(text: bytes) -> None:
            for line in text.decode(errors="replace").splitlines():
                report.note(f"{each.worker.host.label}: {line}")

        each.connection.begin(workers.follow, each.worker.port).result(on_data=show)
        report.note(f"{each.worker.host.label}: the worker has ended")

    run_all(follow, started, len(started))


def stop_worker(
    port: options.Port = values.DEFAULT_PORT,
    hosts: options.Hosts = None,
    everything: Annotated[bool, typer.Option("--all", help="Stop all your workers, on whatever port.")] = False,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Stop a worker, and everything that runs in it."""
    from hvdctr.cluster.hosts import LOCAL, parse
    from hvdctr.cluster.transport.base import ConnectOptions
    from hvdctr.cluster.workers import starter

    targets = [LOCAL] if hosts is None else parse(hosts)
    if dry_run:
        fields = {"hosts": [host.label for host in targets], "port": "all" if everything else port}
        return options.print_fields(fields, as_json)
    stopped = list(
        zip(targets, starter.stop(targets, None if everything else port, ConnectOptions(ssh_config)), strict=True)
    )
    if as_json:
        return options.print_json({"stopped": [{"host": h.label, "port": p} for h, ports in stopped for p in ports]})
    for host, ports in stopped:
        for each in ports:
            print(f"{host.label}: stopped the worker on port {each}")
        if not ports:
            print(f"{host.label}: no worker of yours runs" + ("" if everything else f" on port {port}"))
    return None
