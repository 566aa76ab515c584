"""hvdctr import, and hvdctr images"""

import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from hvdctr.cli import completion, on_cluster, options
from hvdctr.core import report
from hvdctr.settings import values
from hvdctr.settings.flags import Use

_SOURCES = "REGISTRY/NAME:TAG, docker://REGISTRY#NAME:TAG, ngc:23.03-tf1, dockerd://NAME, or a path."
app = typer.Typer(help="Look after the images that you have built or imported.", no_args_is_help=True)


def _image_argument(about: str, metavar: str = "IMAGE") -> Any:
    return typer.Argument(metavar=metavar, help=about, autocompletion=completion.images)


def import_image(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCES)],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="NAME.sqsh or NAME.sif. Default: enroot's name."),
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
    """Convert an image to a squashfs file for enroot and pyxis, or a SIF file for Apptainer, and print its path."""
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
        options.print_record(importing.import_image(found, output, compression, wanted, plain_http, force), as_json)


@app.command("list")
def list_images(as_json: options.Json = False) -> None:
    """List the images."""
    from hvdctr.images import store

    images, rows = [], []
    for each in store.records():
        size = each.path.stat().st_size if each.path.exists() else None
        fields = {"name": each.name, "path": str(each.path), "size": size, "created": each.created}
        images.append(fields | {"source": each.source, "digest": each.digest})
        shown, made = "gone" if size is None else report.size_text(size), time.localtime(each.created)
        rows.append(
            (each.name, shown, time.strftime("%Y-%m-%d %H:%M", made), each.digest.partition(":")[2][:12], each.source)
        )
    if not images and not as_json:
        report.note("there are no images yet: make one with `hvdctr build` or `hvdctr import`")
    else:
        options.print_result(
            {"images": images}, options.table_lines(("NAME", "SIZE", "MADE", "DIGEST", "SOURCE"), rows), as_json
        )


@app.command()
def inspect(
    image: Annotated[str, _image_argument("A stored image, or any .sqsh or .sif file.")], as_json: options.Json = False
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
    words = {None: "not found", True: "yes", False: "no"}
    shown = fields | {"size": report.size_text(size), "architecture": config.architecture}
    shown |= {name: words.get(value, value) for name, value in installed.items()}
    shown |= {"entrypoint": shlex.join(config.entrypoint), "command": shlex.join(config.cmd), "workdir": config.workdir}
    shown["env"] = [f"{name}={value}" for name, value in config.env.items()]
    options.print_result(fields | installed | {"config": config.model_dump()}, options.field_lines(shown), as_json)


@app.command(cls=on_cluster.OnCluster)
def stage(
    image: Annotated[str, _image_argument("A .sqsh or .sif file, a stored image, a recipe or a source.")],
    hosts: options.Hosts = None,
    cluster: on_cluster.Cluster = None,
    runtime: Annotated[options.ImageRuntimeName, typer.Option(help="What is to start the containers.")] = "auto",
    network_interfaces: Annotated[
        str, typer.Option(metavar="LIST", help="Between the hosts, use only these names or subnets.")
    ] = "",
    port_range: Annotated[
        str | None, typer.Option(metavar="LOW-HIGH", help="Between the hosts, use only these ports.")
    ] = None,
    cache_limit: options.CacheLimit = None,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Make an image ready on hosts ahead of a job. They pass it on to each other."""
    from hvdctr.cluster import staging
    from hvdctr.cluster.network import NetworkOptions
    from hvdctr.images.resolve import resolve

    targets = options.targets(hosts)
    ports = None if port_range is None else Use("--port-range", (port_range,)).read(values.port_range)
    limit = options.cache_limit(cache_limit)
    if dry_run:
        options.print_fields({"hosts": [host.label for host in targets], "image": image, "runtime": runtime}, as_json)
        return
    between = NetworkOptions(values.listed(network_interfaces), ports)
    staged = staging.stage(targets, ssh_config, resolve(image), runtime, between, limit)
    rows = [{"host": each.connection.host, "runtime": each.node.runtime, "source": each.source} for each in staged]
    ways = {None: "it was there already", "file": "from the file that it sees", "launcher": "sent from here"}
    ways["changes"] = "made from another version, and the changes"
    line = "{host}: ready for {runtime}; {way}"
    lines = (line.format(**row, way=ways.get(row["source"], f"from {row['source']}")) for row in rows)
    options.print_result({"hosts": rows}, lines, as_json)


@app.command()
def remove(
    names: Annotated[list[str], _image_argument("Names from `hvdctr images list`.", "NAME...")],
    dry_run: options.DryRun = False,
) -> None:
    """Remove images from the store. A file that you had written elsewhere is only forgotten."""
    from hvdctr.images import store

    for record in [store.named(name) for name in dict.fromkeys(names)]:
        if not dry_run:
            store.remove(record)
        kept = f"; its file stays at {record.path}" if not record.in_store and record.path.exists() else ""
        print(f"{'would remove' if dry_run else 'removed'} {record.name}{kept}")


@app.command(cls=on_cluster.OnCluster, short_help="Empty the caches. Images are kept.")
def prune(
    hosts: options.Hosts = None,
    cluster: on_cluster.Cluster = None,
    force: Annotated[bool, typer.Option("--force", help="Also delete jobs' results that were not collected.")] = False,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Empty the caches: layers, build steps, packages, downloads and unused staged images. The store is kept."""
    from hvdctr.cluster.fleet import call_on_each
    from hvdctr.cluster.results import later, summary
    from hvdctr.images import store
    from hvdctr.remote.host import prune

    targets = options.targets(hosts)
    if dry_run and hosts:
        options.print_fields({"hosts": [host.label for host in targets]}, as_json)
        return
    pruned, lines = call_on_each(targets, ssh_config, prune.prune, dry_run, force), []
    for record in [] if hosts else [each for each in store.records() if each.is_gone]:
        pruned[targets[0].label].removed.append(f"the record of {record.name}, whose file is gone")
        if not dry_run:
            store.remove(record)
    removed = "would remove" if dry_run else "removed"
    for host, each in pruned.items():
        lines += [f"{host}: {removed} {what}" for what in each.removed]
        lines += [f"{host}: kept {what}, in use" for what in each.in_use]
        for path, files, size in each.results:
            lines.append(f"{host}: {removed if force else 'kept'} the results in {path}: {summary.amount(files, size)}")
        lines.append(f"{host}: {'would free' if dry_run else 'freed'} {report.size_text(each.bytes)} of files")
    document = [
        {"host": host, **each._asdict(), "results": [found._asdict() for found in each.results]}
        for host, each in pruned.items()
    ]
    options.print_result({"hosts": document}, lines, as_json)
    paths = {found.path for each in pruned.values() for found in each.results}
    if force and not dry_run:
        later.note_removal(paths)
    elif paths and not force:
        report.note("results are kept until `hvdctr collect` has fetched them; --force deletes them")
