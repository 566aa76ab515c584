"""horovodrun's tuning flags, each of which sets one of Horovod's variables."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from hvdctr.settings.flags import OFF, ON, Flag, Parsed, one_of, whole_number


def _count(text: str) -> str:
    return str(whole_number(text, 10**9, least=0))


def _amount(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", text):
        raise ValueError("a number, from 0 up")
    return text


def _share(text: str) -> str:
    if float(_amount(text)) > 1:
        raise ValueError("a number from 0 to 1")
    return text


def _megabytes(text: str) -> str:
    return str(round(float(_amount(text)) * 2**20))


def _on(state: str) -> str:
    return "1" if state == ON else "0"


def _off(state: str) -> str:
    return "1" if state == OFF else "0"


@dataclass(frozen=True)
class Knob:
    name: str  # the flag, without its dashes
    in_config: str  # its section and key in a --config-file
    variable: str
    read: Callable[[str], str]
    more_spellings: str = ""
    more_negations: str = ""

    @property
    def flag(self) -> Flag:
        spellings = f"--{self.name} {self.more_spellings}"
        if self.read in (_on, _off):
            negations = self.more_negations or f"--no-{self.name}"
            return Flag(self.name, spellings, "", f"Sets {self.variable}.", "horovodrun's tuning", negations)
        value = "FILE" if self.read is str else "VALUE"
        return Flag(self.name, spellings, value, f"Sets {self.variable}.", "horovodrun's tuning")


def _plain(section: str, name: str, read: Callable[[str], str], variable: str = "") -> Knob:
    """A knob whose flag, key and variable are the same words, as most are."""
    key = name.replace("-", "_")
    return Knob(name, f"{section}.{key.removeprefix(section + '_')}", variable or f"HOROVOD_{key.upper()}", read)


KNOBS = (
    _plain("params", "fusion-threshold-mb", _megabytes, "HOROVOD_FUSION_THRESHOLD"),
    _plain("params", "cycle-time-ms", _amount, "HOROVOD_CYCLE_TIME"),
    _plain("params", "cache-capacity", _count),
    _plain("params", "hierarchical-allreduce", _on),
    _plain("params", "hierarchical-allgather", _on),
    _plain("params", "torus-allreduce", _on),
    Knob("autotune", "autotune.enabled", "HOROVOD_AUTOTUNE", _on),
    _plain("autotune", "autotune-log-file", str, "HOROVOD_AUTOTUNE_LOG"),
    _plain("autotune", "autotune-warmup-samples", _count),
    _plain("autotune", "autotune-steps-per-sample", _count),
    _plain("autotune", "autotune-bayes-opt-max-samples", _count),
    _plain("autotune", "autotune-gaussian-process-noise", _share),
    _plain("timeline", "timeline-filename", str, "HOROVOD_TIMELINE"),
    _plain("timeline", "timeline-mark-cycles", _on),
    Knob("stall-check", "stall_check.enabled", "HOROVOD_STALL_CHECK_DISABLE", _off),
    _plain("stall_check", "stall-check-warning-time-seconds", _count, "HOROVOD_STALL_CHECK_TIME_SECONDS"),
    _plain("stall_check", "stall-check-shutdown-time-seconds", _count, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"),
    _plain("library_options", "mpi-threads-disable", _on),
    _plain("library_options", "num-nccl-streams", _count),
    _plain("library_options", "thread-affinity", _count),
    _plain("library_options", "gloo-timeout-seconds", _count),
    Knob(
        "log-level", "logging.level", "HOROVOD_LOG_LEVEL", one_of("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")
    ),
    Knob(
        "log-with-timestamp",
        "logging.with_timestamp",
        "HOROVOD_LOG_HIDE_TIME",
        _off,
        "--no-log-hide-timestamp",
        "--log-without-timestamp --log-hide-timestamp",
    ),
)


def variables(given: Parsed) -> dict[str, str]:
    found = {knob.variable: value for knob in KNOBS if (value := given.last(knob.name, knob.read))}
    return found | ({"NCCL_IB_DISABLE": "1"} if given.switch("tcp") else {})
