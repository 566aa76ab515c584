"""`hvdctr import` beside `enroot import`, on the CPU image from a registry on loopback.

    python -m benchmarks.imports [--runs 3] [--only peer|scale] [--scratch FOLDER]

It needs root, Docker with the image from `hvdctr build cpu`, enroot, docker-registry and 40 GB of disk.
"""

import argparse
import compileall
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from isal import igzip

import hvdctr
from benchmarks.measure import measure, median_seconds, print_table
from hvdctr.remote.squashfs.reader import Image
from tests.harness.layers import file, layer
from tests.harness.registries import DockerRegistry
from tests.harness.standin import DOCKER, push_image, push_layer

REPOSITORY = "cpu"
ENROOT_ZSTD = {"ENROOT_SQUASH_OPTIONS": "-comp zstd -Xcompression-level 1"}
SCALE = 10


class Bench:
    def __init__(self, registry, scratch):
        self.registry, self.scratch = registry, scratch
        self.output, self.state = scratch / "out.sqsh", scratch / "state"
        self.runs, self.sizes, self.entries = {}, {}, {}

    def push_cpu_image(self):
        """Docker pushes it, so that the layers are compressed as they are in real registries."""
        name = f"{self.registry.address}/{REPOSITORY}:base"
        for words in (["tag", "hvdctr/cpu", name], ["push", name], ["rmi", name]):
            subprocess.run(["docker", *words], check=True, stdout=subprocess.DEVNULL)
        accept = {"Accept": f"{DOCKER}.distribution.manifest.v2+json"}
        manifest = self.registry.client.get(f"{REPOSITORY}/manifests/base", headers=accept).json()
        document = json.loads(self.registry.client.get(f"{REPOSITORY}/blobs/{manifest['config']['digest']}").content)
        self.settings = document["config"]
        self.layers = list(zip(manifest["layers"], document["rootfs"]["diff_ids"], strict=True))

    def push(self, tag, layers):
        push_image(self.registry, REPOSITORY, tag, layers, self.settings)

    def run(self, label, tool, tag, cold, env=None):
        if cold:
            shutil.rmtree(self.state, ignore_errors=True)
        self.state.mkdir(exist_ok=True)
        paths = {f"ENROOT_{name}_PATH": str(self.state) for name in ("CACHE", "DATA", "RUNTIME", "TEMP")}
        env = paths | {"ENROOT_ALLOW_HTTP": "y", "HVDCTR_HOME": str(self.state)} | (env or {})
        program = ["enroot", "import"] if tool == "enroot" else [sys.executable, "-m", "hvdctr", "import"]
        run = measure([*program, "-o", self.output, f"docker://{self.registry.address}#{REPOSITORY}:{tag}"], env)
        print(f"{label}: {run.seconds:.2f} s, {run.processor_seconds:.1f} s of processor", file=sys.stderr)
        self.runs.setdefault(label, []).append(run)
        self.sizes[label] = self.output.stat().st_size
        with Image(str(self.output)) as image:
            self.entries[label] = image.superblock.inode_count
        self.output.unlink()

    def seconds(self, label):
        return median_seconds(self.runs[label])

    def peak(self, label):
        return max(run.peak_bytes for run in self.runs[label]) / 1e6

    def print_runs(self):
        rows = [
            (
                label,
                f"{self.seconds(label):.1f} ({min(r.seconds for r in runs):.1f} to {max(r.seconds for r in runs):.1f})",
                f"{self.sizes[label] / 1e6:,.0f}",
                f"{self.entries[label]:,}",
                f"{self.peak(label):,.0f}",
            )
            for label, runs in self.runs.items()
        ]
        print_table(("Import", "Seconds", "Output, MB", "Inodes", "Peak memory, MB"), rows)


def beside_enroot(bench, runs):
    small = layer(file("opt/train.py", b"print('one more line')\n"))
    bench.push("changed", [*bench.layers, push_layer(bench.registry, REPOSITORY, lambda stream: stream.write(small))])
    for _ in range(runs):
        for tool in ("hvdctr", "enroot"):
            bench.run(f"{tool}, cold", tool, "base", cold=True)
            bench.run(f"{tool}, one layer added", tool, "changed", cold=False)
        bench.run("enroot with zstd 1, cold", "enroot", "base", cold=True, env=ENROOT_ZSTD)

    def faster(theirs, ours):
        return bench.seconds(theirs) / bench.seconds(ours)

    return [
        ("Cold, times faster than enroot", faster("enroot, cold", "hvdctr, cold"), ">=", 7),
        ("Cold, times faster than enroot with zstd 1", faster("enroot with zstd 1, cold", "hvdctr, cold"), ">=", 4),
        ("One layer added, times faster", faster("enroot, one layer added", "hvdctr, one layer added"), ">=", 15),
        ("Output size, as a share of enroot's", bench.sizes["hvdctr, cold"] / bench.sizes["enroot, cold"], "<=", 0.5),
        ("Peak memory, MB", bench.peak("hvdctr, cold"), "<=", 400),
    ]


def at_scale(bench, runs):
    """Ten copies of the image under ten folders; and the same bytes with the entries of just one copy."""
    tars = []
    for index, (descriptor, _) in enumerate(bench.layers):
        tars.append(bench.scratch / f"layer{index}.tar")
        with tempfile.TemporaryFile(dir=bench.scratch) as packed, tars[-1].open("wb") as plain:
            with bench.registry.client.stream("GET", f"{REPOSITORY}/blobs/{descriptor['digest']}") as response:
                packed.writelines(response.iter_raw())
            packed.seek(0)
            shutil.copyfileobj(igzip.open(packed), plain, 1 << 20)

    def pushed(write, copies):
        return [
            push_layer(bench.registry, REPOSITORY, lambda s, t=t, c=c: write(t, c, s)) for c in copies for t in tars
        ]

    one = pushed(_write_moved, [0])
    bench.push("one", one)
    bench.push("ten", one + pushed(_write_moved, range(1, SCALE)))
    bench.push("bytes", one + pushed(_write_as_one_file, range(1, SCALE)))
    for _ in range(runs):
        bench.run("hvdctr, one copy", "hvdctr", "one", cold=True)
        bench.run("hvdctr, ten copies", "hvdctr", "ten", cold=True)
    bench.run("hvdctr, the bytes of ten, the entries of one", "hvdctr", "bytes", cold=True)
    return [
        (
            "Ten copies, times the time of one",
            bench.seconds("hvdctr, ten copies") / bench.seconds("hvdctr, one copy"),
            "<=",
            12,
        ),
        (
            "Ten times the bytes alone, peak memory, MB",
            bench.peak("hvdctr, the bytes of ten, the entries of one"),
            "<=",
            400,
        ),
    ]


def _write_moved(path, copy, stream):
    with tarfile.open(path) as source, path.open("rb") as raw:
        while member := source.next():
            member.name = f"copy{copy}/{member.name}"
            member.linkname = f"copy{copy}/{member.linkname}" if member.islnk() else member.linkname
            member.pax_headers = {key: value for key, value in member.pax_headers.items() if "path" not in key}
            raw.seek(member.offset_data)
            stream.write(member.tobuf())
            _copy(raw, stream, member.size + -member.size % 512)
            source.members.clear()
    stream.write(bytes(1024))


def _write_as_one_file(path, copy, stream):
    member = tarfile.TarInfo(f"copy{copy}/{path.name}")
    member.size = path.stat().st_size
    stream.write(member.tobuf())
    with path.open("rb") as raw:
        _copy(raw, stream, member.size)
    stream.write(bytes(-member.size % 512 + 1024))


def _copy(source, target, size):
    for left in range(size, 0, -(1 << 20)):
        target.write(source.read(min(left, 1 << 20)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=("peer", "scale"))
    parser.add_argument("--scratch", default="/var/tmp", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(hvdctr.__file__).parent, quiet=1)  # as pip does when it installs
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name, DockerRegistry(Path(name, "registry")) as registry:
        bench = Bench(registry, Path(name))
        bench.push_cpu_image()
        parts = {"peer": beside_enroot, "scale": at_scale}
        targets = [
            each for key, part in parts.items() if arguments.only in (None, key) for each in part(bench, arguments.runs)
        ]
    bench.print_runs()
    met = [value >= bound if sign == ">=" else value <= bound for _, value, sign, bound in targets]
    rows = [
        (what, f"{value:.3g}", f"{sign} {bound}", "yes" if ok else "NO")
        for (what, value, sign, bound), ok in zip(targets, met, strict=True)
    ]
    print_table(("Measure", "Result", "Target", "Met"), rows)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
