"""The line of `hvdctr clusters add`, which has the settings of launch and of both schedulers; and its file's text."""

import os
from collections.abc import Sequence

import yaml

from hvdctr import runtimes
from hvdctr.cluster.hosts import MOST_HOSTS
from hvdctr.core.errors import UsageError
from hvdctr.runtimes.base import Mount
from hvdctr.settings import clusters, flags, launch_settings
from hvdctr.settings.flags import OFF, ON, Flag, Parsed, Use
from hvdctr.settings.launch_flags import SETTINGS
from hvdctr.settings.submit import k8s, sbatch_flags, slurm
from hvdctr.settings.submit.line import WORKERS

OWN = [
    Flag("force", "--force", "", "Replace a cluster of this name. Its file is kept, as NAME.yaml.old-N.", "Options"),
    Flag("dry-run", "--dry-run", "", "Print the file, and write nothing.", "Options"),
    Flag("help", "-h --help", "", "Show this message and exit.", "Options"),
]
_LAUNCHS = {flag.key: flag for flag in SETTINGS if flag.key not in clusters.OF_ONE_JOB}
_PODS = {flag.key: flag for flag in k8s.OWN if flag.key not in (*_LAUNCHS, WORKERS.key)}
TABLE = [*_PODS.values(), WORKERS, *_LAUNCHS.values(), *OWN]  # of two with one spelling, the later has it
_PATHS = (
    *("hostfile", "ssh-config", "ssh-dir", "ssh-identity-file", "config-file", "host-discovery-script"),
    *("image", "pip", "requirements", "kubeconfig"),
)


def _of_sbatch(spelling: str) -> Flag | None:
    if spelling.strip("-=") in clusters.OF_ONE_JOB:
        raise UsageError(f"a cluster cannot have {spelling.rstrip('=')}", "give it to each job")
    found = sbatch_flags.flag(spelling)
    return found if found and found.key.startswith(sbatch_flags.PREFIX) else None


def parse(words: Sequence[str]) -> Parsed:
    given = slurm.sorted_out(flags.parse(TABLE, words, _of_sbatch))
    for_slurm = any(key.startswith(sbatch_flags.PREFIX) for key in given.given)
    names = (use.name for uses in given.given.values() for use in uses)
    if for_slurm and (letter := next((each for each in names if each in ("-N", "-n", "-p")), None)):
        raise UsageError(f"{letter} could be sbatch's option or mpirun's", "write its long name")
    if given.command:
        raise UsageError(f"a cluster has no command, such as {given.command[0]!r}", "put that in a job file")
    return given


def _check(given: Parsed) -> None:
    """As for a job that gives what a cluster may leave to it."""
    lacking = {"max-restarts": "1"} if "spare" in given else {}
    lacking |= {"image": "IMAGE"} if runtimes.starts_image(launch_settings.runtime_of(given)) else {}
    given.number(WORKERS.key, MOST_HOSTS)
    job = Parsed({key: [Use(key, (value,))] for key, value in lacking.items()}, ("true",))
    launch_settings.read(given.over(job, ()))


def _anywhere(key: str, text: str) -> str:
    """A value that means the same in every folder."""
    if key == "mount" and not text.startswith(("/", "~")):
        return str(Mount.parse(text))
    is_plainly_one = os.path.isfile(text) or (text.startswith(".") and os.path.exists(text))
    is_path = key in _PATHS and (key not in ("image", "pip", "host-discovery-script") or is_plainly_one)
    return os.path.abspath(text) if is_path and not text.startswith("~") else text


def _value(key: str, uses: Sequence[Use]) -> object:
    flag = _LAUNCHS.get(key) or _PODS.get(key)
    if key == "mca":
        return {use.values[0]: use.values[1] for use in uses}
    if flag and (flag.adds_up or key in ("hosts", "network-interfaces")):
        return [_anywhere(key, use.values[0]) for use in uses]
    first, *more = uses[-1].values
    return [first, *more] if more else {ON: True, OFF: False}.get(first, _anywhere(key, first))


def text(given: Parsed) -> str:
    given = given.without([flag.key for flag in OWN])
    if not given.given:
        raise UsageError("the cluster has no settings", "give some, as in -H a,b --image ngc-tf2")
    _check(given)
    document: dict[str, object] = {"version": 1}
    sections: dict[str, dict[str, object]] = {"slurm": {}, "k8s": {}}
    for key, uses in given.given.items():
        name, value = key.removeprefix(sbatch_flags.PREFIX), _value(key, uses)
        if key in _LAUNCHS:
            document[name] = value
            continue
        for section in sections if key == WORKERS.key else ["k8s" if key in _PODS else "slurm"]:
            sections[section][name] = value
    document |= {name: section for name, section in sections.items() if section}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)
