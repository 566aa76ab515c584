"""The settings that come from mpirun's options: MCA parameters, and how ranks are mapped and bound."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from hvdctr.cluster import hosts
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.launch.launchers import mpirun
from hvdctr.launch.spec import JobSpec
from hvdctr.settings import mpirun_flags
from hvdctr.settings.flags import Parsed, Use
from hvdctr.settings.launch_flags import FLAGS

_OURS_ALONE = ("plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent", "plm")


def unpacked(given: Parsed) -> tuple[Parsed, dict[str, str], tuple[str, ...]]:
    """The settings, with those that were inside mpirun's own options; the MCA parameters; and what is passed on."""
    given, passed_on = _with_mpi_args(given)
    mca = _mca_variables(os.environ) | dict(given.each("mca", _mca_pair))
    return _with_rsh_args(_with_mca_twins(given, mca), mca), mca, passed_on


def _with_mca_twins(given: Parsed, mca: dict[str, str]) -> Parsed:
    """Take out the parameters that say what -x and -hostfile do. On mpirun's line, a secret would show in `ps`."""
    listed = mca.pop("mca_base_env_list", "").split(mca.pop("mca_base_env_list_delimiter", "") or ";")
    found = {"env": [Use("mca_base_env_list", (each,)) for each in listed if each]}
    path = mca.pop("orte_default_hostfile", "") or mca.pop("prte_default_hostfile", "")
    if path and not given.given.keys() & {"hosts", "host-discovery-script", "workers"} and os.path.isfile(path):
        found["hostfile"] = [Use("orte_default_hostfile", (path,))]
    return given.over(Parsed({key: uses for key, uses in found.items() if uses}), FLAGS)


def with_variables(mca: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """These parameters, over those among the ranks' variables."""
    merged = _mca_variables(env) | dict(mca)
    if unsafe := [key for key, value in merged.items() if mpirun.reads(key) and re.search(r'["$`\\\n]', value)]:
        fact = f"the value of {unsafe[0]} holds a quote, a backslash, a $ or a line break"
        raise UsageError(fact, "leave it out: mpirun hands this parameter to a shell on the other hosts")
    return merged


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError("words whose quotes are closed") from None


def _with_mpi_args(given: Parsed) -> tuple[Parsed, tuple[str, ...]]:
    """Merge the options in --mpi-args that we know, since mpirun refuses repeats. Also returns the rest."""
    ours, passed_on = mpirun_flags.split([word for each in given.each("mpi-args", _words) for word in each])
    return given.over(mpirun_flags.parse(ours), FLAGS), tuple(passed_on)


def _mca_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Open MPI's parameters among these variables. mpirun itself must have them, not just the ranks."""
    return {
        name.removeprefix("OMPI_MCA_"): value for name, value in environment.items() if name.startswith("OMPI_MCA_")
    }


def _mca_pair(key: str, value: str) -> tuple[str, str]:
    if not re.fullmatch(r"\w+", key, re.ASCII):
        raise ValueError("a parameter's name and then its value, as in: -mca pml ob1")
    return key, value


def _with_rsh_args(given: Parsed, mca: dict[str, str]) -> Parsed:
    """Take the port and the key from mpirun's ssh settings, and drop those: we do its logins ourselves."""
    line = " ".join(mca.pop(key, "") for key in (*_OURS_ALONE, "plm_rsh_args", "plm_ssh_args"))
    for key, letter in (("port", "p"), ("ssh-identity-file", "i")):
        if found := re.search(rf"(?<!\S)-{letter}\s*(\S+)", line):
            given = given.over(Parsed({key: [Use("plm_rsh_args", (found[1],))]}), FLAGS)
    return given


def with_mapping(given: Parsed, job: JobSpec) -> JobSpec:
    """Add how the ranks are mapped to hosts, numbered and bound."""
    read = mpirun_flags.policy("dist", "node", "pe-list", "ppr", "rankfile", "seq", "slot")
    map_by = given.last("map-by", read) or job.map_by
    if per_host := given.number("npernode", hosts.MOST_SLOTS):
        if map_by.lower().startswith("ppr:") and not map_by.lower().startswith(f"ppr:{per_host}:node"):
            raise UsageError(f"both -N {per_host} and --map-by {map_by} set the ranks on a host", "give one of them")
        modifiers = map_by.split(":")[3 if map_by.lower().startswith("ppr:") else 1 :]
        map_by = ":".join([f"ppr:{per_host}:node", *modifiers])
    if cores := given.number("cpus-per-proc", 4096):
        map_by += f":PE={cores}" if "pe=" not in map_by.lower() else ""
    if not job.ranks and re.match(r"ppr:\d+:(?!node)", map_by, re.IGNORECASE):
        report.warn(
            f"the job has a rank for each slot, whatever --map-by {map_by} would give", "set the count with -np"
        )
    wanted = re.search("[:,]oversubscribe", map_by, re.IGNORECASE)
    wanted_by_mca = job.mca.get("rmaps_base_oversubscribe", "0").lower() not in ("0", "false")
    binding = "hwthread" if "--use-hwthread-cpus" in job.mpirun_options else "core"
    return replace(
        job,
        map_by=map_by,
        rank_by=given.last("rank-by", mpirun_flags.policy("fill", "node", "slot", "span")),
        # PE=N gives each rank N processors, which means nothing to ranks that are not bound.
        bind_to=given.last("bind-to", mpirun_flags.policy("cpu-list", "none"))
        or (binding if re.search("[:,]pe=", map_by, re.IGNORECASE) else job.bind_to),
        oversubscribe=given.switch("oversubscribe") if "oversubscribe" in given else bool(wanted or wanted_by_mca),
    )
