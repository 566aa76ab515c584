"""The container runtimes. Each turns a ContainerSpec into a command line, and touches no machine."""

from hvdctr.remote.common.containers import GPUS, NETWORK, Probe
from hvdctr.runtimes import apptainer, bwrap, docker, enroot, host, none
from hvdctr.runtimes.base import Runtime

AUTO, IN_PLACE = "auto", "none"
RUNTIMES: dict[str, Runtime] = {  # --runtime auto tries them in this order
    "docker": docker.Docker(),
    "enroot": enroot.Enroot(),
    "bwrap": bwrap.Bubblewrap(),
    "apptainer": apptainer.Apptainer(),
    "host": host.OnHost(),
    IN_PLACE: none.InPlace(),
}


def starts_image(name: str) -> bool:
    """False for a runtime that runs things on the host, or in the container that we are in already."""
    return name == AUTO or RUNTIMES[name].image_form is not None


def takes_environment(name: str) -> bool:
    """Whether its workers get the user's own environment in place of an image."""
    return name != AUTO and RUNTIMES[name].takes_environment


def probes(*names: str, gpus: bool = False, network: bool = False) -> dict[str, Probe]:
    """What a host is to try in order to choose among these runtimes, for a worker that needs its GPUs or its network.

    A runtime that the user has named is given its chance with the GPUs, since the sign that it has a hook may be wrong.
    """
    needed = {"all", *([GPUS] if gpus and AUTO in names else []), *([NETWORK] if network else [])}
    chosen = {name: RUNTIMES[name].probe for name in (filter(starts_image, RUNTIMES) if AUTO in names else names)}
    return {
        name: probe._replace(limits=tuple(each for each in probe.limits if each.matters_for in needed))
        for name, probe in chosen.items()
    }
