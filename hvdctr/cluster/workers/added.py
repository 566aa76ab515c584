"""How a worker gets the packages of --pip: as a mount, and a .pth file in the image's Python that leads there."""

from dataclasses import dataclass

from hvdctr.cluster.workers.workerplan import PACKAGES
from hvdctr.images.store import LocalImage
from hvdctr.runtimes.base import Mount

PTH = "hvdctr-packages.pth"
SITE = "hvdctr-site"  # among the packages: a file that names Packages.site


@dataclass(frozen=True)
class Packages:
    image: LocalImage
    site: str  # the folder of the image's Python that gets the .pth file

    def mounts(self, tree: str) -> tuple[Mount, ...]:
        """`tree` is where a host has unpacked them."""
        return Mount(tree, PACKAGES, read_only=True), Mount(f"{tree}/{PTH}", f"{self.site}/{PTH}", read_only=True)
