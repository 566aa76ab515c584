"""hvdctr start-worker and stop-worker"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from hvdctr import runtimes
from hvdctr.cli import completion, on_cluster, options
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.remote.common import facts
from hvdctr.runtimes.base import Mount
from hvdctr.settings import values

if TYPE_CHECKING:
    from hvdctr.cluster.workers.starter import Started

_IMAGE = "A .sqsh or .sif file, a stored image, a recipe or a source. Default: the only one."


def start_worker(
    port: options.Port = values.DEFAULT_PORT,
    image: Annotated[str | None, typer.Option(metavar="IMAGE", help=_IMAGE, autocompletion=completion.images)] = None,
    hosts: options.Hosts = None,
    cluster: on_cluster.Cluster = None,
    runtime: options.Runtime = "auto",
    mount: Annotated[list[str] | None, typer.Option(metavar="SRC[:DST[:ro]]", help="Mount a path of the host.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="Set a variable in the worker.")] = None,
    workdir: Annotated[str | None, typer.Option(metavar="FOLDER", help="Default: the current folder.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, metavar="COUNT", help="How many GPUs. Default: all.")] = None,
    gpu_ids: Annotated[str | None, typer.Option(metavar="IDS", help="Which GPUs, as in 0,3.")] = None,
    writable: Annotated[
        bool, typer.Option("--writable", "--rw", help="Let jobs change the image's files, until it stops.")
    ] = False,
    pip: Annotated[list[str] | None, typer.Option(metavar="SPEC", help="Add a Python package to the image.")] = None,
    requirements: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Add the packages of this requirements file.")
    ] = None,
    cache_limit: options.CacheLimit = None,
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
    from hvdctr.cluster.packages import cache
    from hvdctr.cluster.transport.base import ConnectOptions
    from hvdctr.cluster.workers.starter import Starter
    from hvdctr.core.parallel import run_all
    from hvdctr.images import resolve
    from hvdctr.settings.launch_settings import package_request, worker_options

    targets = options.targets(hosts)
    all_here = all(host.is_local for host in targets)
    if runtime == runtimes.AUTO and not image and all_here and facts.in_container() and facts.find_program("sshd"):
        runtime = runtimes.IN_PLACE
        report.note(f"this is a container, so sshd runs in it (--runtime {runtime})")
    mounts = [Mount.parse(each) for each in mount or []]
    wanted = worker_options(runtime, image, mounts, env or [], workdir, gpus, gpu_ids, writable)
    image = (image or resolve.default_name()) if runtimes.starts_image(runtime) else None
    wanted = replace(wanted, cache_limit=options.cache_limit(cache_limit))
    request = package_request(pip or [], requirements or [])
    if request and not image:
        raise UsageError("packages can only be added to an image", "install them with pip where the worker is to run")
    if dry_run:
        fields = {"hosts": [host.label for host in targets], "port": port, "image": image, "runtime": runtime}
        fields |= {"mounts": [str(each) for each in wanted.mounts], "env": list(wanted.env)}
        options.print_fields(fields | {"workdir": wanted.workdir or wanted.folder}, as_json)
        return
    with Fleet(ConnectOptions(ssh_config, start_timeout)) as fleet:
        found = resolve.resolve(image) if image else None
        packages = cache.resolve(request, found, wanted) if request and found else None
        starter = Starter(fleet, found, keys.ensure(ssh_dir), wanted, foreground, packages=packages)
        started = starter.start_all(targets, port)
        _print_started(started, as_json)
        if foreground:
            run_all(_follow, started, len(started))
        else:
            starter.leave_running(started)


def _print_started(started: Sequence["Started"], as_json: bool) -> None:
    rows, lines = [], []
    for each in started:
        host, port = each.worker.host.label, each.worker.port
        rows.append({"host": host, "port": port, "runtime": each.runtime, "started": each.fresh})
        lines.append(f"{host}: worker {'ready' if each.fresh else 'already running'} on port {port} ({each.runtime})")
    options.print_result({"workers": rows}, lines, as_json)


def _follow(started: "Started") -> None:
    from hvdctr.remote.host import workers

    def show(text: bytes) -> None:
        for line in text.decode(errors="replace").splitlines():
            report.note(f"{started.connection.host}: {line}")

    started.connection.begin(workers.follow, started.worker.port).result(on_data=show)
    show(b"the worker has ended")


def stop_worker(
    port: options.Port = values.DEFAULT_PORT,
    hosts: options.Hosts = None,
    cluster: on_cluster.Cluster = None,
    everything: Annotated[bool, typer.Option("--all", help="Stop all your workers, on whatever port.")] = False,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Stop a worker, and everything that runs in it."""
    from hvdctr.cluster.fleet import call_on_each
    from hvdctr.remote.host import workers

    targets = options.targets(hosts)
    if dry_run:
        fields = {"hosts": [host.label for host in targets], "port": "all" if everything else port}
        options.print_fields(fields, as_json)
        return
    found, lines = call_on_each(targets, ssh_config, workers.stop, None if everything else port), []
    stopped = {host: [each.port for each in outcomes if each.was_running] for host, outcomes in found.items()}
    for host, ports in stopped.items():
        nothing = f"{host}: no worker of yours runs" + ("" if everything else f" on port {port}")
        lines += [f"{host}: stopped the worker on port {each}" for each in ports] or [nothing]
    rows = [{"host": host, "port": each} for host, ports in stopped.items() for each in ports]
    options.print_result({"stopped": rows}, lines, as_json)
    if homes := [(host, each.home) for host, outcomes in found.items() for each in outcomes if each.home]:
        from hvdctr.cluster.results import later, summary
        from hvdctr.core.names import new_name

        report.note("\n".join(summary.kept(later.adopt(new_name("worker"), homes, ssh_config))))
