"""The image's own horovodrun, which Gloo and elastic jobs need.

horovodrun puts all of its variables on command lines, and gives the primary's to every host. So it gets only those that
it needs in order to run, and each rank takes its own container's. Its `ssh` is a script of ours.
"""

import shlex
from collections.abc import Mapping

from hvdctr.launch.launchers import mpirun, rsh
from hvdctr.launch.launchers.base import Launcher, Needs
from hvdctr.launch.spec import JobSpec
from hvdctr.launch.topology import JobHost, Topology
from hvdctr.remote.common.shell import exports
from hvdctr.remote.job import rank_script
from hvdctr.remote.job.rank_script import RankSetup
from hvdctr.remote.job.runner import Start

_HOSTS_FILE = "hosts"
_JOB_FOLDER = "${HVDCTR_JOB:-$HVDCTR_PRIMARY_JOB}"
_NEEDED = (
    r"PATH|HOME|USER|LANG|LC_\w+|TMPDIR|LD_LIBRARY_PATH|LD_PRELOAD|PYTHON(PATH|HOME|USERBASE)|TF_USE_LEGACY_KERAS"
    r"|(OPAL|PMIX|PRTE)_(INSTALL_)?PREFIX|(OMPI|PMIX|PRTE)_MCA_\w+"
)
_GIVEN_TO_A_RANK = (
    "HOSTNAME RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE "
    "GLOO_RENDEZVOUS_ADDR GLOO_RENDEZVOUS_PORT CONTROLLER CPU_OPERATIONS"
)
# The line that horovodrun would run on a host, `cd FOLDER ; VARIABLES COMMAND`, is run here. Its command logs in.
_SSH = '#!/bin/sh\nfor line; do :; done\nexec /bin/sh -c "exec env ${line#*; }"\n'


class Horovodrun(Launcher):
    def needs(self, job: JobSpec) -> Needs:
        return Needs(
            "horovodrun",
            "Horovod",
            open_mpi=not job.gloo,
            ssh=True,
            least_horovod=24 if job.elastic and job.elastic.cooldown else 20,
            own_name_on_network=job.gloo,
            start_timeouts=4,  # it first imports TensorFlow
        )

    def starts(self, job: JobSpec, topology: Topology) -> Mapping[int, Start]:
        argv = ["horovodrun", "--disable-cache", "-np", str(topology.ranks or "<ranks>")]
        argv += ["--verbose"] if job.verbose else []
        files = {"bin/ssh": _SSH}
        if job.gloo:
            argv += ["--gloo", "--network-interface", topology.hosts[0].interface, *_gloo_hosts(job, topology)]
            argv += ["/bin/sh", "gloo-rank"]
            files |= {"gloo-rank": _gloo_rank(job), **self.host_files(dict(enumerate(topology.slots)))}
        else:
            argv += [*_mpi_options(job, topology), "/bin/sh", "-c", f'. "{_JOB_FOLDER}/{rank_script.FILE}"']
        files["horovodrun"] = f"""\
chmod +x bin/ssh
export PATH="$PWD/bin:$PATH" HVDCTR_PRIMARY_JOB="$PWD" PYTHONUNBUFFERED=1
export RES_OPTIONS=attempts:0  # it looks up our aliases, and must not wait for a name server
{"" if job.gloo else _mca_exports(job, topology)}\
exec "$@"
"""
        return {0: Start(("/bin/sh", "horovodrun", *argv), files, _NEEDED)}

    def host_files(self, slots: Mapping[int, int]) -> Mapping[str, str]:
        return {_HOSTS_FILE: _host_lines(slots)}

    def rank_setup(self, job: JobSpec, topology: Topology, host: JobHost) -> RankSetup:
        variables = mpirun.ranks_variables(job)
        if job.gloo:  # horovodrun names one interface for all hosts. Each is told its own.
            return RankSetup("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", variables | {"HOROVOD_GLOO_IFACE": host.interface})
        # Undo what horovodrun's mpirun line forces on the ranks.
        forced = "NCCL_SOCKET_IFNAME RES_OPTIONS OMPI_MCA_pml OMPI_MCA_btl OMPI_MCA_btl_tcp_if_include"
        prologue = f'unset {forced}\n. "{_JOB_FOLDER}/environment"\n{_mca_exports(job, topology)}'
        return RankSetup(variables=variables, prologue=prologue)


def _mca_exports(job: JobSpec, topology: Topology) -> str:
    return exports({f"OMPI_MCA_{key}": value for key, value in mpirun.settings(job, topology).items()})


def _mpi_options(job: JobSpec, topology: Topology) -> list[str]:
    argv = ["--mpi", "-H", mpirun.host_list(topology.slots), f"--binding-args={shlex.join(mpirun.placing(job))}"]
    argv += ["--network-interface", topology.subnet] if len(topology.hosts) > 1 else []
    options = list(job.mpirun_options)
    for key, value in mpirun.settings(job, topology).items():
        if topology.open_mpi >= 5 and not key.startswith(("pml", "btl")):  # its runtime overlooks OMPI_MCA_
            options += ["--mca", key, value]
    return argv + ([f"--mpi-args={shlex.join(options)}"] if options else [])


def _host_lines(slots: Mapping[int, int]) -> str:
    """What horovodrun discovers, from each host's index and slots."""
    return "".join(f"{rsh.alias(index)}:{count}\n" for index, count in slots.items() if count)


def _gloo_hosts(job: JobSpec, topology: Topology) -> list[str]:
    elastic = job.elastic
    if not elastic:
        return ["-H", ",".join(_host_lines(dict(enumerate(topology.slots))).split())]
    argv = ["--host-discovery-script", f"cat {_HOSTS_FILE}", "--elastic-timeout", str(elastic.timeout)]
    for flag, value in (("min-np", elastic.least), ("max-np", elastic.most), ("reset-limit", elastic.reset_limit)):
        argv += [] if value is None else [f"--{flag}", str(value)]
    return argv + (["--blacklist-cooldown-range", *map(str, elastic.cooldown)] if elastic.cooldown else [])


def _gloo_rank(job: JobSpec) -> str:
    """The script that horovodrun runs on the primary for each rank. It logs in, and starts the rank."""
    names = _GIVEN_TO_A_RANK.split() + (["ELASTIC"] if job.elastic else [])
    variables = " ".join(f"HOROVOD_{name}=$HOROVOD_{name}" for name in names)
    return f"""exec /bin/sh rsh "$HOROVOD_HOSTNAME" "export {variables};" '. "$HVDCTR_JOB/{rank_script.FILE}"'\n"""
