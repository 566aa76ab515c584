"""hvdctr with one more runtime and one more launcher. Each is one class and one row of a table."""

import shlex

from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.launchers.base import Launcher, Needs
from hvdctr.remote.common.containers import TREE, Command, Probe
from hvdctr.remote.job import rank_script
from hvdctr.remote.job.runner import Start
from hvdctr.runtimes import RUNTIMES
from hvdctr.runtimes.base import Mount, Runtime
from hvdctr.runtimes.common import account_files, etc_mounts


class Chroot(Runtime):
    """A chroot in a user namespace, with nothing but util-linux."""

    probe = Probe("unshare", test=("unshare", "--user", "true"), fix="allow user namespaces")
    image_form = TREE

    def command(self, spec, node):
        files = account_files(node.user, node.uid, node.gid, spec.home)
        system = [Mount(path, path) for path in ("/dev", "/proc", "/sys")]
        lines = [f"cd {shlex.quote(spec.root)}", "mount -t tmpfs none tmp", "mount -t tmpfs none run"]
        for mount in system + spec.ordered_mounts + etc_mounts(spec, *files):
            source, target = shlex.quote(mount.source), shlex.quote(f".{mount.target}")
            lines += [
                f"[ -e {target} ] || if [ -d {source} ]; then mkdir -p {target}; else touch {target}; fi",
                f"mount --rbind {source} {target}",
            ]
        lines.append('exec unshare --root=. setpriv --ambient-caps=-all "$@"')
        argv = [node.program, "--map-current-user", "--keep-caps", "--mount", "sh", "-ec", "\n".join(lines), "sh"]
        return Command((*argv, *spec.command), {**spec.image_env, "RUNTIME": "chroot"}, inherit_env=False, files=files)


class Shell(Launcher):
    """A shell on each host starts that host's ranks, with no MPI and no login."""

    def needs(self, job):
        return Needs("sh", "a shell")

    def starts(self, job, topology):
        starts = {}
        for index, host in enumerate(topology.hosts):
            script = "".join(
                f'RANK={rank} LOCAL_RANK={local} {shlex.join(rank_script.COMMAND)} & ranks="$ranks $!"\n'
                for local, rank in enumerate(host.placement.ranks)
            )
            starts[index] = Start(("sh", "-c", f"{script}for each in $ranks; do wait $each || exit; done"))
        return starts

    def rank_setup(self, job, topology, host):
        variables = {"WORLD_SIZE": str(topology.ranks), "MASTER_ADDR": topology.hosts[0].address}
        return rank_script.RankSetup("RANK", "LOCAL_RANK", variables)


RUNTIMES["chroot"] = Chroot()
LAUNCHERS["shell"] = Shell()

if __name__ == "__main__":
    from hvdctr.cli.main import main

    main()
