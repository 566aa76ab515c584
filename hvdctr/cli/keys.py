"""hvdctr keys"""

from typing import TYPE_CHECKING, Annotated

import typer

from hvdctr.cli import options
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError

if TYPE_CHECKING:
    from hvdctr.cluster.keys import Keys

app = typer.Typer(
    help="Make and hand out the keys that workers use. Your own ~/.ssh is never changed.", no_args_is_help=True
)


def _print(keys: "Keys", as_json: bool) -> None:
    from hvdctr.cluster.keys import fingerprint

    fields = {
        "folder": str(keys.folder),
        "login_key": fingerprint(keys.authorized),
        "host_key": keys.host and fingerprint(keys.host.public),
        "can_launch": keys.identity is not None,
    }
    options.print_fields(fields, as_json)


@app.command()
def init(ssh_dir: options.SshDir = None, dry_run: options.DryRun = False, as_json: options.Json = False) -> None:
    """Make the keys, unless there are some already."""
    from hvdctr.cluster import keys

    if dry_run:
        action = "keep" if keys.find(ssh_dir) else "create"
        options.print_fields({"folder": str(ssh_dir or keys.default_folder()), "action": action}, as_json)
    else:
        _print(keys.ensure(ssh_dir), as_json)


@app.command()
def distribute(
    hosts: Annotated[str, typer.Option("-H", "--hosts", metavar="HOSTS", help="Hosts, as in a,b or gpu[01-16].")],
    force: Annotated[bool, typer.Option("--force", help="Put aside keys that a host made for itself.")] = False,
    ssh_dir: options.SshDir = None,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Send hosts what they need to start workers for you: the public key and the host key."""
    from hvdctr.cluster import distribute as sending
    from hvdctr.cluster import keys
    from hvdctr.cluster.hosts import parse
    from hvdctr.cluster.transport.base import ConnectOptions

    targets = parse(hosts)
    if dry_run:
        fields = {"folder": str(ssh_dir or keys.default_folder()), "hosts": [host.label for host in targets]}
        return options.print_fields(fields, as_json)
    changed = sending.distribute(keys.ensure(ssh_dir), targets, ConnectOptions(ssh_config), force)
    if as_json:
        return options.print_json(
            {"hosts": [{"host": h.label, "changed": c} for h, c in zip(targets, changed, strict=True)]}
        )
    for host, sent in zip(targets, changed, strict=True):
        print(f"{host.label}: {'keys installed' if sent else 'has these keys already'}")
    return None


@app.command()
def rotate(ssh_dir: options.SshDir = None, dry_run: options.DryRun = False, as_json: options.Json = False) -> None:
    """Replace the keys. The old ones are kept in a folder beside them."""
    from hvdctr.cluster import keys

    if dry_run:
        options.print_fields({"folder": str(ssh_dir or keys.default_folder()), "action": "replace"}, as_json)
    else:
        _print(keys.rotate(ssh_dir), as_json)
        report.note("running workers keep the old keys: stop them, distribute the keys again, and start them")


@app.command()
def show(ssh_dir: options.SshDir = None, as_json: options.Json = False) -> None:
    """Print the key folder and the keys' fingerprints."""
    from hvdctr.cluster import keys

    found = keys.find(ssh_dir)
    if found is None:
        raise HvdctrError(f"there are no keys in {ssh_dir or keys.default_folder()}", "run `hvdctr keys init`")
    _print(found, as_json)
