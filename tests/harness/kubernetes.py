"""A real Kubernetes of one node, inside a test host. Its images are loaded by hand, since there is no registry."""

import contextlib
import hashlib
import io
import json
import re
import subprocess
import tarfile

from cryptography.hazmat.primitives import serialization as how
from cryptography.hazmat.primitives.asymmetric import ec

from hvdctr.images.config import oci_architecture
from hvdctr.remote.squashfs import unpack
from hvdctr.remote.squashfs.reader import Image
from tests.harness import needs
from tests.harness.cluster import eventually

CPU_IMAGE, TINY_IMAGE, TOOLS_IMAGE = "example.test/cpu:1", "example.test/tiny:1", "example.test/tools:1"
HERE = "/run/host"
CTR = f"ctr --address {HERE}/containerd.sock --namespace k8s.io"
# The kubelet would set these for the whole machine. It is shown files that have the values which it wants.
SYSCTLS = {
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


def _files(address):
    key = ec.generate_private_key(ec.SECP256R1())
    login = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [
            {
                "name": "test",
                "cluster": {
                    "server": f"https://{address}:6443",
                    "certificate-authority": f"{HERE}/certs/apiserver.crt",
                },
            }
        ],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{HERE}/containerd.sock",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [address],
        "clusterDomain": "cluster.local",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
    }
    addresses = {"type": "host-local", "subnet": "10.214.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    network = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "pods", "isGateway": True}
    return {
        "accounts.key": key.private_bytes(
            how.Encoding.PEM, how.PrivateFormat.TraditionalOpenSSL, how.NoEncryption()
        ).decode(),
        "tokens.csv": 'test,admin,1,"system:masters"\n',
        "kubeconfig": json.dumps(login),
        "kubelet.json": json.dumps(kubelet),
        "cni/pods.conf": json.dumps(network | {"ipam": addresses}),
        "Corefile": f".:53 {{\nkubernetes cluster.local {{\nkubeconfig {HERE}/kubeconfig\n}}\n}}\n",
        "containerd.toml": f"""\
version = 2
root = "{HERE}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
address = "{HERE}/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{TOOLS_IMAGE}"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{HERE}/cni"
""",
        **{f"sysctl/{name}": f"{value}\n" for name, value in SYSCTLS.items()},
    }


def _tools_layer():
    """busybox and git: the pods' first process, and what clones their code."""
    git = ["/usr/bin/git", "/usr/lib/git-core/git-remote-http"]
    libraries = set(re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", *git], capture_output=True, text=True).stdout))
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
        for path in (*git, *libraries):
            tar.add(path)
        for name in ("sh", "sleep", "mkdir", "mv"):
            tar.add(needs.program("busybox"), f"bin/{name}")
    return [layer.getvalue()]


def _load(host, name, pieces):
    """As an archive of `docker save`, with one layer."""
    digest, layer = hashlib.sha256(), host.folder / "layer.tar"
    with layer.open("wb") as stream:
        for piece in pieces:
            digest.update(piece)
            stream.write(piece)
    config = {"architecture": oci_architecture(), "os": "linux"}
    config["config"] = {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], "Cmd": ["sleep", "86400"]}
    config["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{digest.hexdigest()}"]}
    (host.folder / "config.json").write_text(json.dumps(config))
    listed = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    (host.folder / "manifest.json").write_text(json.dumps(listed))
    host.run("sh", "-c", f"tar c manifest.json config.json layer.tar | {CTR} images import -", root=True, cwd=HERE)
    layer.unlink()


def load(host, name, path):
    """Gives the node a squashfs file's image, under this name."""
    with Image(str(path)) as image:
        _load(host, name, unpack.to_tar(image))
    return name


@contextlib.contextmanager
def running(host):
    """The host's ordinary user may then use kubectl and hvdctr."""
    programs = needs.conda("kubernetes") / "bin"
    for name in ("containerd", "runc", "/usr/lib/cni/bridge"):
        needs.program(name)
    for name, text in _files(host.address).items():
        (host.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (host.folder / name).write_text(text)
    (host.folder / "bin/kubectl").symlink_to(programs / "kubectl")
    host.write(".kube/config", (host.folder / "kubeconfig").read_text())
    private = ["mount -t tmpfs tmpfs /var/lib", "mount -t tmpfs tmpfs /var/log", "mount --make-rshared /"]
    private += [f"mount --bind {HERE}/sysctl/{name} /proc/sys/{name}" for name in SYSCTLS]
    host.run("sh", "-ec", "\n".join(private), root=True)
    client = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0"

    def answers(*words):
        return host.run("kubectl", *words, status=None).returncode == 0

    with contextlib.ExitStack() as daemons:

        def start(line):
            daemons.enter_context(host.daemon(line, HERE))

        start("containerd --config=containerd.toml")
        start(f"{programs}/etcd --data-dir=/var/lib/etcd --unsafe-no-fsync")
        start(
            f"{programs}/kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs "
            f"--advertise-address={host.address} --token-auth-file=tokens.csv --service-cluster-ip-range=10.215.0.0/24 "
            "--service-account-issuer=test --service-account-key-file=accounts.key "
            "--service-account-signing-key-file=accounts.key --kubelet-preferred-address-types=InternalIP"
        )
        eventually((host.folder / "containerd.sock").exists)
        _load(host, TOOLS_IMAGE, _tools_layer())
        eventually(lambda: answers("get", "--raw=/readyz"), 90)
        start(
            f"{programs}/kube-controller-manager {client} --service-account-private-key-file=accounts.key "
            "--flex-volume-plugin-dir=/var/lib/flex"
        )
        start(f"{programs}/kube-scheduler {client}")
        start(
            f"{programs}/kubelet --config=kubelet.json --kubeconfig=kubeconfig --node-ip={host.address} "
            "--volume-plugin-dir=/var/lib/flex"
        )
        start(f"{programs}/coredns -conf Corefile")
        eventually(lambda: answers("wait", "--for=condition=Ready", f"node/{host.name}", "--timeout=1s"), 90)
        eventually(lambda: answers("get", "serviceaccount/default"))
        yield
