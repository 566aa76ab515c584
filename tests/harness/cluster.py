"""A test cluster: hosts in namespaces of their own, each with its own sshd, home, /tmp, /run and /dev/shm.

The bridge lives in one more namespace, so the machine's own network, users and settings are never touched. Every host
has a docker0 with the same address, and an interface whose name no other host has.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from hvdctr.cluster.keys import KeyPair
from tests.harness import needs
from tests.harness.command import has_crashed

REPOSITORY = Path(__file__).parents[2]
USER, UID = "researcher", 4242
HOME = f"/home/{USER}"
PATH = "/run/host/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SUBNET = "10.213.7"
# Words in the command line of anything that hvdctr starts.
OURS = ("hvdctr", "reaper.py", "orted", "prted", "mpirun", "sleep", "allreduce.py", "trouble.py", "training.py")
# What a host on the machine's own network needs in order to reach the package mirrors.
NETWORK_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "PIP_INDEX_URL")


def find(program):
    return shutil.which(program, path=PATH)


def unavailable():
    """Why there can be no test cluster here, if that is so."""
    if os.getuid():
        return "the test cluster needs root to make its namespaces"
    if missing := [name for name in ("unshare", "nsenter", "setpriv", "ip", "ssh", "sshd") if not find(name)]:
        return f"the test cluster needs {', '.join(missing)}"
    tried = subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"], capture_output=True, text=True)
    return f"namespaces cannot be made here: {tried.stderr.strip()}" if tried.returncode else None


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return result


def remove_folder(path):
    """Many files at a time: on a disk that is mounted with `discard`, each removal waits for the device."""
    subprocess.run(["sh", "-c", 'find "$0" -xdev -type f -print0 | xargs -0r -P 32 -n 200 rm -f', path], check=True)
    shutil.rmtree(path)


class Host:
    def __init__(self, name, folder, init, address):
        self.name, self.folder, self.address = name, folder, address
        self._init = init
        self.pid = int(Path(f"/proc/{init.pid}/task/{init.pid}/children").read_text())

    def path(self, inside):
        """Where the test finds a path of this host."""
        return Path(f"/proc/{self.pid}/root") / os.path.join(HOME, inside).lstrip("/")

    def write(self, inside, text, mode=0o644):
        """Write a file as the ordinary user. A relative path starts in the home."""
        self.run(
            "sh", "-c", 'mkdir -p "$(dirname "$0")" && cat >"$0" && chmod "$1" "$0"', inside, f"{mode:o}", input=text
        )

    def install(self, name, script):
        """Put a program first on the PATH."""
        (self.folder / "bin" / name).write_text(script)
        (self.folder / "bin" / name).chmod(0o755)

    def give_apptainer(self, name="apptainer"):
        """Put conda-forge's on the PATH, if this machine has it."""
        if prefix := needs.apptainer():
            (self.folder / "bin" / name).symlink_to(prefix / "bin" / name)

    @contextlib.contextmanager
    def having(self, name, script):
        """While this lasts, a program is first on the PATH."""
        path, aside = self.folder / "bin" / name, self.folder / f"{name}.aside"
        if path.exists():
            path.rename(aside)
        self.install(name, script)
        try:
            yield
        finally:
            path.unlink()
            if aside.exists():
                aside.rename(path)

    @contextlib.contextmanager
    def lacking(self, name):
        """While this lasts, a program that the host was given is not on the PATH."""
        with self.having(name, ""):
            (self.folder / "bin" / name).chmod(0o644)
            yield

    def command(self, *argv, root=False, cwd=None, env=None):
        user, home = ("root", "/root") if root else (USER, HOME)
        variables = {"HOME": home, "USER": user, "PATH": PATH, "LANG": "C.UTF-8"}
        if not self.address:
            variables |= {name: os.environ[name] for name in NETWORK_VARIABLES if name in os.environ}
        become = [] if root else ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--init-groups"]
        assignments = [f"{name}={value}" for name, value in (variables | (env or {})).items()]
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--uts", "--ipc", "--net", "--pid"]
        return [*enter, *become, "env", "-i", f"--chdir={os.path.join(home, cwd or '')}", *assignments, *map(str, argv)]

    def run(self, *argv, status=0, input="", **where):  # noqa: A002
        """Run a command, by default as the ordinary user. With `status=None`, any exit status will do."""
        done = subprocess.run(self.command(*argv, **where), input=input, capture_output=True, text=True)
        said = f"{shlex.join(map(str, argv))} on {self.name} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        assert status in (None, done.returncode), said
        return done

    def hvdctr(self, line, *more, **options):
        done = self.run("hvdctr", *shlex.split(line), *more, **options)
        assert not has_crashed(done.stderr), done.stderr
        return done

    @contextlib.contextmanager
    def started(self, *argv, **where):
        """Run a command in the background. Its `inner` attribute is the command's pid, for signals."""
        pipe = subprocess.PIPE
        with subprocess.Popen(self.command(*argv, **where), stdout=pipe, stderr=pipe, text=True) as process:
            process.inner = int(eventually(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text))
            try:
                yield process
            finally:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):  # it has just ended
                        os.kill(process.inner, 9)

    @contextlib.contextmanager
    def daemon(self, line, folder):
        """Root runs it in a folder. Its log is among the host's files."""
        log = f"/run/host/{Path(line.split()[0]).name}.log"
        with self.started("sh", "-c", f"exec {line} >{log} 2>&1", root=True, cwd=folder):
            yield

    def processes(self):
        """The command line of each of the host's live processes, by its pid there."""
        found = {}
        for entry in self.path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if line := (entry / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace").strip():
                    found[int(entry.name)] = line
        return found

    def running(self, *words):
        return {pid: line for pid, line in self.processes().items() if pid != 1 and any(word in line for word in words)}

    def bytes_sent(self):
        return int(self.path(f"/sys/class/net/{self.interface}/statistics/tx_bytes").read_text())

    @contextlib.contextmanager
    def _changed(self, do, undo):
        self.run(*do, root=True)
        try:
            yield
        finally:
            self.run(*undo, root=True)

    def changed(self, do, undo):
        """Two lines for root's shell."""
        return self._changed(["sh", "-c", do], ["sh", "-c", undo])

    def leftovers(self):
        """Whatever a job with workers of its own has left here."""
        found = list(self.running(*OURS).values())
        for pattern in (
            f"tmp/hvdctr-{UID}/workers/*",
            "tmp/hvdctr-login-*",
            "home/*/.local/share/hvdctr/results/*",
        ):
            found += self.path("/").glob(pattern)
        # A killed PyTorch leaves such a file of its OpenMP library, under any launcher.
        found += [each for each in self.path("/").glob("dev/shm/*") if not each.name.startswith("__KMP_REGISTERED_LIB")]
        return found + (self.run("docker", "ps", "-aq").stdout.split() if self.running("dockerd") else [])

    def filtering(self, rule):
        """While this lasts, an nftables rule applies to what other hosts send."""
        needs.program("nft")
        chain = f'chain in {{ type filter hook input priority 0; iifname != "lo" {rule}; }}'
        return self._changed(["nft", f"table inet test {{ {chain}; }}"], ["nft", "delete table inet test"])

    def firewall(self, open_ports):
        return self.filtering(f"tcp flags & (syn|ack) == syn tcp dport != {{ {open_ports} }} drop")

    def unplugged(self):
        return self._changed(*(["ip", "link", "set", self.interface, state] for state in ("down", "up")))

    def small_disk(self, path, size, *options):
        self.run("mkdir", "-pm700", path)
        settings = ",".join([f"size={size}", f"uid={UID}", "mode=700", *options])
        return self._changed(["mount", "-t", "tmpfs", "-o", settings, "tmpfs", path], ["umount", "--lazy", path])

    def stop(self):
        """Ending a host's first process ends all of it."""
        self._init.stdin.close()
        self._init.stdout.close()
        self._init.wait()


class Cluster:
    def __init__(self, folder, names, awkward=True):
        self.awkward = awkward  # with differing interface names, and a docker0 on each host
        self.folder = folder
        self.hosts = {}
        self.addresses = {name: f"{SUBNET}.{index}" for index, name in enumerate(names, 1)}
        self.user_key, self.host_key = KeyPair.generate(), KeyPair.generate()
        self.shared = folder / "shared"  # every host has it at /home/shared
        self.shared.mkdir(parents=True)
        os.chown(self.shared, UID, UID)
        hold = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._switch = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._switch.stdout.readline()
        self._ip(self._switch.pid, "link add switch type bridge", "link set switch up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self.hosts.values():
            if "dockerd" in str(host.processes()):
                host.run("sh", "-c", "docker ps -q | xargs -r docker rm -f", root=True, status=None)
            host.stop()
        self._switch.communicate()
        remove_folder(self.folder)

    def __getitem__(self, name):
        return self.hosts[name]

    def leftovers(self):
        return [each for host in self.hosts.values() for each in host.leftovers()]

    def _ip(self, pid, *commands):
        enter = ["nsenter", f"--target={pid}", "--net", find("ip"), "-batch", "-"]
        subprocess.run(enter, input="\n".join(commands), text=True, check=True)

    def move_interface(self, host, name, other):
        self._ip(host.pid, f"link set {name} netns {other.pid}")
        self._ip(other.pid, f"link set {name} up")

    def add(self, name, docker=False, python=None, exposed=()):
        """Start a host. One whose name the cluster was not given shares the machine's network, and has no sshd."""
        address, folder = self.addresses.get(name), self.folder / name
        python = Path(python or sys.executable).resolve()
        self._lay_out(folder, python)
        daemons = {"sshd": [find("sshd"), "-De", "-f", "/run/host/sshd_config"]} if address else {}
        if docker:
            daemons["dockerd"] = [find("dockerd"), "--config-file=/run/host/dockerd.json"]
        shown = {REPOSITORY, Path(sys.prefix), Path(sys.base_prefix), python.parents[1], *exposed} - {Path("/usr")}
        listed = "".join(f"{each} {host}\n" for host, each in self.addresses.items() if host != name)
        settings = {
            "name": name,
            "folder": str(folder),
            "user": USER,
            "uid": UID,
            "hosts": address and f"127.0.0.1 localhost\n127.0.1.1 {name}\n{listed}",  # as Debian writes it
            "exposed": [*((str(path), str(path), True) for path in shown), (str(self.shared), "/home/shared", False)],
            "daemons": daemons,
        }
        unshare = [
            "unshare",
            "--uts",
            "--mount",
            "--ipc",
            "--pid",
            "--fork",
            "--mount-proc",
            *["--net"] * bool(address),
        ]
        init = subprocess.Popen(
            [*unshare, sys.executable, "-IS", str(Path(__file__).with_name("host_init.py")), json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
            cwd="/",
            start_new_session=True,
        )
        assert init.stdout.readline() == b"ready\n", f"{name} did not start"
        host = self.hosts[name] = Host(name, folder, init, address)
        if docker:  # first, since a daemon without a bridge removes any docker0 that it finds
            eventually(lambda: host.run("docker", "info", status=None).returncode == 0, 60)
        if address:
            self._plug_in(host)
            eventually(lambda: "Server listening" in (folder / "sshd.log").read_text())
        return host

    def _plug_in(self, host):
        number = host.address.rpartition(".")[2]
        host.interface = f"{('eth', 'ens', 'eno')[int(number) % 3]}{number}" if self.awkward else "eth0"
        docker0 = ("link add docker0 type bridge", "address add 172.17.0.1/16 dev docker0", "link set docker0 up")
        self._ip(
            self._switch.pid,
            f"link add port{number} type veth peer name {host.interface} netns {host.pid}",
            f"link set port{number} master switch up",
        )
        self._ip(
            host.pid,
            "link set lo up",
            *(docker0 if self.awkward else ()),
            f"address add {host.address}/24 dev {host.interface}",
            f"link set {host.interface} up",
        )

    def _lay_out(self, folder, python):
        docker = {"data-root": "/run/host/docker", "group": USER, "bridge": "none"}
        docker |= dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False)
        files = {
            "dockerd.json": json.dumps(docker),
            "host_key": self.host_key.private,
            "sshd_config": f"HostKey /run/host/host_key\nUsePAM no\nPidFile none\nStrictModes no\nSetEnv PATH={PATH}\n",
            "bin/hvdctr": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m hvdctr "$@"\n',
        }
        for home in ("root", f"home/{USER}"):
            files[f"{home}/.ssh/id_ed25519"] = self.user_key.private
            files[f"{home}/.ssh/authorized_keys"] = self.user_key.public
            files[f"{home}/.ssh/known_hosts"] = f"* {self.host_key.public}"
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
            (folder / name).chmod(0o755 if name.startswith("bin/") else 0o600)
        for name in ("etc", "etc-work", "tmp"):
            (folder / name).mkdir()
        (folder / "tmp").chmod(0o1777)
        (folder / "bin/python3").symlink_to(python)
        for path in (folder / "home" / USER, *(folder / "home" / USER).rglob("*")):
            os.chown(path, UID, UID)
