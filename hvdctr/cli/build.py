"""hvdctr build"""

from pathlib import Path
from typing import Annotated

import typer

from hvdctr.cli import options
from hvdctr.core.errors import UsageError
from hvdctr.settings import values


def build(
    recipe: Annotated[
        str | None,
        typer.Argument(help="A YAML file, or a bundled recipe such as cpu (the default). After -f: the context."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("-f", "--file", metavar="DOCKERFILE", help="Build this Dockerfile.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="Write NAME.sqsh or NAME.sif, and not to the store."),
    ] = None,
    tag: Annotated[str | None, typer.Option("-t", "--tag", metavar="NAME", help="The image's name.")] = None,
    base: Annotated[str | None, typer.Option(metavar="SOURCE", help="Build on this image instead.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", "--build-arg", metavar="NAME=VALUE", help="Set a parameter, as in tag=21.06-tf1-py3."),
    ] = None,
    builder: Annotated[
        values.BuilderName,
        typer.Option(help="What runs the steps. rootless: enroot, or else bwrap."),
    ] = "auto",
    compression: options.Compression = "zstd",
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file that -o names.")] = False,
    print_dockerfile: Annotated[
        bool, typer.Option("--print-dockerfile", help="Print the recipe as a Dockerfile, and build nothing.")
    ] = False,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Show the steps' output.")] = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Build an image from a recipe or a Dockerfile, and print the path of its squashfs file."""
    from hvdctr.images import store
    from hvdctr.images.build import building, dockerfile, steps
    from hvdctr.images.build.recipe import load

    given = values.variables(settings or [])
    wanted = building.BuildOptions(tag, output, base, given, builder, compression, no_cache, force, verbose)
    if print_dockerfile:
        if file:
            raise UsageError("--print-dockerfile is for recipes", "leave out -f")
        print(dockerfile.render(load(recipe or "cpu"), base, given), end="")
        return
    fields: dict[str, object]
    if file:
        name = building.dockerfile_name(file, wanted)
        fields = {"name": name, "builder": "docker", "dockerfile": str(file)}
    else:
        plan = building.plan(recipe or "cpu", wanted)
        name, titles = plan.name, [steps.title(step) for step in plan.recipe.file.steps]
        chosen = plan.node.runtime if plan.node else "docker"
        fields = {"name": name, "builder": chosen, "base": str(plan.base), "steps": titles}
    if dry_run:
        options.print_fields(fields | {"path": str(output or store.file_for(name))}, as_json)
    elif file:
        options.print_record(building.build_dockerfile(file, Path(recipe) if recipe else None, wanted), as_json)
    else:
        options.print_record(building.build(plan), as_json)
