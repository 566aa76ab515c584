"""hvdctr import, and hvdctr images"""

import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hvdctr.cli import completion, options
from hvdctr.core import report
from hvdctr.settings import values

if TYPE_CHECKING:
    from hvdctr.images.store import Record

app = typer.Typer(help="Look after the images that you have built or imported.", no_args_is_help=True)


def import_image(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="REGISTRY/NAME:TAG, docker://REGISTRY#NAME:TAG, ngc:23.03-tf1, dockerd://NAME, or a path.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.sqsh", help="Default: enroot's name, in this folder.")
    ] = None,
    compression: options.Compression = "zstd",
    platform: Annotated[
        str | None, typer.Option("--platform", "-a", "--arch", metavar="OS/ARCH", help="Default: this machine's.")
    ] = None,
    plain_http: Annotated[bool, typer.Option("--plain-http", help="Talk to the registry without TLS.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file, if it exists.")] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Convert an image to a squashfs file for enroot and pyxis, and print its path."""
    from hvdctr.images import importing
    from hvdctr.images.sources import reference
    from hvdctr.images.sources.manifests import Platform

    found = reference.parse(source)
    wanted = Platform.parse(platform) if platform else None
    output = output or Path(found.file_name)
    importing.check_output(output, force)
    if dry_run:
        fields = {"source": str(found), "path": str(output.absolute()), "compression": compression}
        options.print_fields(fields | {"platform": wanted and str(wanted)}, as_json)
    else:
        options.print_record(importing.import_image(found, output, compression, wanted, plain_http), as_json)


def _summary(record: "Record") -> dict[str, Any]:
    size = record.path.stat().st_size if record.path.exists() else None
    fields = {"name": record.name, "path": str(record.path), "size": size, "created": record.created}
    return fields | {"source": record.source, "digest": record.digest}


@app.command("list")
def list_images(as_json: options.Json = False) -> None:
    """List the images."""
    from hvdctr.images import store

    images = [_summary(record) for record in store.records()]
    if as_json:
        return options.print_json({"images": images})
    if not images:
        return report.note("there are no images yet: make one with `hvdctr build` or `hvdctr import`")
    rows = [
        (
            each["name"],
            "gone" if each["size"] is None else report.size_text(each["size"]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each["created"])),
            each["digest"].partition(":")[2][:12],
            each["source"],
        )
        for each in images
    ]
    return options.print_table(("NAME", "SIZE", "MADE", "DIGEST", "SOURCE"), rows)


@app.command()
def inspect(
    image: Annotated[
        str,
        typer.Argument(metavar="IMAGE", help="A stored image, or any .sqsh file.", autocompletion=completion.images),
    ],
    as_json: options.Json = False,
) -> None:
    """Show an image's source, settings and software."""
    from hvdctr.images import resolve, software
    from hvdctr.remote.squashfs.reader import Image

    found = resolve.existing(image)
    with Image(str(found.path)) as opened:
        installed, compression = asdict(software.survey(opened, found.info.config)), opened.compression
    size, config = found.path.stat().st_size, found.info.config
    fields: dict[str, Any] = {"name": found.name, "path": str(found.path), "size": size, "compression": compression}
    fields |= {"source": found.info.source or None, "digest": found.info.digest or None}
    if as_json:
        return options.print_json(fields | installed | {"config": config.model_dump()})
    fields |= {"size": report.size_text(size), "architecture": config.architecture}
    fields |= {
        name: {None: "not found", True: "yes", False: "no"}.get(value, value) for name, value in installed.items()
    }
    fields |= {
        "entrypoint": shlex.join(config.entrypoint),
        "command": shlex.join(config.cmd),
        "workdir": config.workdir,
    }
    return options.print_fields(fields | {"env": [f"{name}={value}" for name, value in config.env.items()]}, False)


@app.command()
def stage(
    image: Annotated[
        str,
        typer.Argument(
            metavar="IMAGE",
            help="A .sqsh file, a stored image, a recipe or a source.",
            autocompletion=completion.images,
        ),
    ],
    hosts: options.Hosts = None,
    runtime: Annotated[options.ImageRuntimeName, typer.Option(help="What is to start the containers.")] = "auto",
    network_interfaces: Annotated[
        str, typer.Option(metavar="LIST", help="Between the hosts, use only these names or subnets.")
    ] = "",
    port_range: Annotated[
        str | None, typer.Option(metavar="LOW-HIGH", help="Between the hosts, use only these ports.")
    ] = None,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Make an image ready on hosts ahead of a job. They pass it on to each other."""
    from hvdctr.cluster import staging
    from hvdctr.cluster.hosts import LOCAL, parse
    from hvdctr.cluster.network import NetworkOptions
    from hvdctr.cluster.transport.base import ConnectOptions
    from hvdctr.images.resolve import resolve
    from hvdctr.settings.flags import Parsed, Use

    targets = [LOCAL] if hosts is None else parse(hosts)
    given = Parsed({} if port_range is None else {"ports": [Use("--port-range", (port_range,))]})
    between = NetworkOptions(
        tuple(network_interfaces.replace(",", " ").split()), given.last("ports", values.port_range)
    )
    if dry_run:
        fields = {"hosts": [host.label for host in targets], "image": image, "runtime": runtime}
        return options.print_fields(fields, as_json)
    staged = staging.stage(targets, ConnectOptions(ssh_config), resolve(image), runtime, between)
    rows = [{"host": each.connection.host, "runtime": each.node.runtime, "source": each.source} for each in staged]
    if as_json:
        return options.print_json({"hosts": rows})
    ways = {None: "it was there already", "file": "from the file that it sees", "launcher": "sent from here"}
    for row in rows:
        print(f"{row['host']}: ready for {row['runtime']}; {ways.get(row['source']) or 'from ' + str(row['source'])}")
    return None


@app.command()
def remove(
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME...", help="Names from `hvdctr images list`.", autocompletion=completion.images),
    ],
    dry_run: options.DryRun = False,
) -> None:
    """Remove images from the store. A file that you had written elsewhere is only forgotten."""
    from hvdctr.images import store

    for record in [store.named(name) for name in dict.fromkeys(names)]:
        if not dry_run:
            store.remove(record)
        kept = f"; its file stays at {record.path}" if not record.in_store and record.path.exists() else ""
        print(f"{'would remove' if dry_run else 'removed'} {record.name}{kept}")


@app.command(short_help="Empty the caches. Images are kept.")
def prune(
    hosts: options.Hosts = None,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Empty the caches: packed layers, build steps, and staged images that no worker uses. Images are kept."""
    from hvdctr.cluster import staging
    from hvdctr.cluster.hosts import LOCAL, parse
    from hvdctr.cluster.transport.base import ConnectOptions
    from hvdctr.images import store

    targets = [LOCAL] if hosts is None else parse(hosts)
    if dry_run and hosts:
        return options.print_fields({"hosts": [host.label for host in targets]}, as_json)
    pruned = staging.prune(targets, ConnectOptions(ssh_config), dry_run)
    results = [{"host": host.label, **each._asdict()} for host, each in zip(targets, pruned, strict=True)]
    for record in [] if hosts else [each for each in store.records() if each.is_gone]:
        results[0]["removed"].append(f"the record of {record.name}, whose file is gone")
        if not dry_run:
            store.remove(record)
    if as_json:
        return options.print_json({"hosts": results})
    for each in results:
        for what in each["removed"]:
            print(f"{each['host']}: {'would remove' if dry_run else 'removed'} {what}")
        for what in each["in_use"]:
            print(f"{each['host']}: kept {what}, in use")
        print(f"{each['host']}: {'would free' if dry_run else 'freed'} {report.size_text(each['bytes'])} of files")
    return None
