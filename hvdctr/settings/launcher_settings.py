"""Which launcher `launch`'s flags ask for, and an elastic job's settings."""

import itertools
import os
from dataclasses import replace

from hvdctr.cluster.hosts import MOST_SLOTS
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.launch.launchers import LAUNCHERS
from hvdctr.launch.spec import Elastic, JobSpec
from hvdctr.settings.flags import Parsed, Use, one_of, whole_number
from hvdctr.settings.launch_flags import ELASTIC

_MOST = 1_000_000
_FOR_GLOO = "horovodrun"


def with_launcher(given: Parsed, job: JobSpec) -> JobSpec:
    launcher = given.last("launcher", one_of(*LAUNCHERS))
    if given.switch("check-build"):
        return job
    elastic = _elastic(given, job.ranks)
    gloo = given.switch("gloo") or bool(elastic)
    if not gloo:
        return replace(job, launcher=launcher or job.launcher)
    what = "an elastic job" if elastic else "Gloo"
    if launcher not in (None, _FOR_GLOO):
        raise UsageError(f"{what} needs {_FOR_GLOO}", f"leave out --launcher {launcher}")
    if given.switch("jsrun") or ("gloo" in given and not given.switch("gloo")):
        raise UsageError(f"{what} does not run on MPI", "leave out --mpi and --jsrun")
    if job.network.port_range:
        raise UsageError(f"{what} cannot be kept to a range of ports", "leave out --port-range, or use MPI")
    if unused := [f"--{key}" for key in ("mca", "bind-to", "map-by", "mpi-args") if key in given]:
        report.warn(f"{what} does not use {', '.join(unused)}")
    return replace(job, launcher=_FOR_GLOO, gloo=True, elastic=elastic, map_by=JobSpec.map_by)


def _cooldown(low: str, high: str) -> tuple[int, int]:
    try:
        first = whole_number(low, 3600)
        return first, whole_number(high, 3600, least=first)
    except ValueError:
        raise ValueError("two rising numbers of seconds from 1 to 3600, as in 10 100") from None


def _elastic(given: Parsed, ranks: int | None) -> Elastic | None:
    if "min-np" not in given and "host-discovery-script" not in given:
        if unused := [f"--{flag.key}" for flag in ELASTIC if flag.key in given]:
            report.warn(f"only an elastic job uses {', '.join(unused)}", "add --min-np or --host-discovery-script")
        return None
    least, most = given.number("min-np", _MOST), given.number("max-np", _MOST)
    named = [(name, count) for name, count in (("--min-np", least), ("-np", ranks), ("--max-np", most)) if count]
    for (low, small), (high, large) in itertools.pairwise(named):
        if small > large:
            raise UsageError(f"{low} is {small}, which is more than {high} {large}", "keep --min-np ≤ -np ≤ --max-np")
    return Elastic(
        script=given.text("host-discovery-script"),
        least=least,
        most=most,
        slots_per_host=given.number("slots-per-host", MOST_SLOTS),
        timeout=given.number("elastic-timeout", _MOST) or seconds_in("HOROVOD_ELASTIC_TIMEOUT") or Elastic.timeout,
        reset_limit=given.number("reset-limit", _MOST, least=0),
        cooldown=given.last("blacklist-cooldown-range", _cooldown),
    )


def seconds_in(variable: str) -> int | None:
    value = os.environ.get(variable)
    return Use(variable, (value,)).read(lambda text: whole_number(text, 86400)) if value else None
