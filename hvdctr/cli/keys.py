"""hvdctr keys"""

from typing import TYPE_CHECKING, Annotated

import typer

from hvdctr.cli import on_cluster, options
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError

if TYPE_CHECKING:
    from hvdctr.cluster.keys import Keys

app = typer.Typer(
    help="Make and hand out the keys that workers use. Your own ~/.ssh is never changed.", no_args_is_help=True
)


def _print(found: "Keys", as_json: bool) -> None:
    from hvdctr.cluster import keys

    fields = {"folder": str(found.folder), "login_key": keys.fingerprint(found.authorized)}
    host_key = found.host and keys.fingerprint(found.host.public)
    options.print_fields({**fields, "host_key": host_key, "can_launch": found.identity is not None}, as_json)


@app.command()
def init(ssh_dir: options.SshDir = None, dry_run: options.DryRun = False, as_json: options.Json = False) -> None:
    """Make the keys, unless there are some already."""
    from hvdctr.cluster import keys

    if dry_run:
        action = "keep" if keys.find(ssh_dir) else "create"
        options.print_fields({"folder": str(ssh_dir or keys.default_folder()), "action": action}, as_json)
    else:
        _print(keys.ensure(ssh_dir), as_json)


@app.command(cls=on_cluster.OnCluster)
def distribute(
    hosts: Annotated[str, typer.Option("-H", "--hosts", metavar="HOSTS", help="Hosts, as in a,b or gpu[01-16].")],
    cluster: on_cluster.Cluster = None,
    force: Annotated[bool, typer.Option("--force", help="Put aside keys that a host made for itself.")] = False,
    ssh_dir: options.SshDir = None,
    ssh_config: options.SshConfig = None,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Send hosts what they need to start workers for you: the public key and the host key."""
    from hvdctr.cluster import keys
    from hvdctr.cluster.fleet import call_on_each
    from hvdctr.remote.host.keys import install

    targets = options.targets(hosts)
    if dry_run:
        fields = {"folder": str(ssh_dir or keys.default_folder()), "hosts": [host.label for host in targets]}
        options.print_fields(fields, as_json)
        return
    changed = call_on_each(targets, ssh_config, install, keys.ensure(ssh_dir).worker_files(), force)
    lines = (f"{host}: {'keys installed' if sent else 'has these keys already'}" for host, sent in changed.items())
    options.print_result({"hosts": [{"host": host, "changed": sent} for host, sent in changed.items()]}, lines, as_json)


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
