"""What the user asks of a launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_FORWARDED_FAMILIES = ("HOROVOD_", "NCCL_", "TF_", "UCX_")


@dataclass(frozen=True)
class Job:
    command: tuple[str, ...]
    ranks: int | None = None  # None: one for each slot
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None  # the user's current folder, in which the job runs if the workers see it
    workdir: str | None = None  # a folder that it must run in
    verbose: bool = False


def family_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The launcher's variables that ranks get without being named. The rest may be secrets, or wrong over there."""
    return {name: value for name, value in environment.items() if name.startswith(_FORWARDED_FAMILIES)}
