"""hvdctr demo"""

from typing import Annotated

import typer

from hvdctr.cli import options


def demo(
    image: Annotated[str, typer.Option(metavar="IMAGE", help="An image with TensorFlow 2 and Horovod.")] = "cpu",
    runtime: options.Runtime = "auto",
    dry_run: options.DryRun = False,
) -> None:
    """Train a small model on two workers on this machine, building the image first if need be."""
    from hvdctr.bench import demo as running

    if dry_run:
        options.print_fields({"image": image, "runtime": runtime, "workers": running.RANKS}, as_json=False)
    else:
        print(running.demo(image, runtime))
