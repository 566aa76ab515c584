"""A job's batch script, which runs `hvdctr launch` in its allocation."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdctr.cluster.gitsource import Source
from hvdctr.cluster.packages.request import Request as PackageRequest
from hvdctr.cluster.workers.options import WorkerOptions
from hvdctr.core.errors import UsageError
from hvdctr.jobs.records import Record
from hvdctr.remote.common.folders import HOME_VARIABLE

SCRIPT = "job.sbatch"


@dataclass(frozen=True)
class Request:
    record: Record
    sbatch: Sequence[str]  # its options
    verb: Sequence[str]  # hvdctr's command: launch, or a benchmark
    flags: Sequence[Sequence[str]]  # each of that command's, with its values
    arguments: Sequence[str]  # what follows them
    source: Source | None
    files: Mapping[str, Path]  # by the flag that names each
    packages: tuple[PackageRequest, WorkerOptions] | None = None

    @property
    def all_options(self) -> list[str]:
        record, output = self.record, str(self.record.log).replace("%", "%%")
        return [
            f"--job-name={record.name}",
            f"--chdir={record.workdir}",
            f"--output={output}",
            "--open-mode=append",
            *self.sbatch,
        ]


def script(request: Request, pinned: Mapping[str, str]) -> str:
    """The script's text. `pinned` has values that take the place of those of the request's flags."""
    flags = [words for words in request.flags if words[0].partition("=")[0].removeprefix("--") not in pinned]
    flags += [[f"--{key}={value}"] for key, value in pinned.items()]
    lines = [
        [sys.executable, "-m", "hvdctr", *request.verb, "--name", request.record.name],
        *flags,
        ["--", *request.arguments],
    ]
    directives = "".join(f"#SBATCH {_quoted(each)}\n" for each in request.all_options)
    home = os.environ.get(HOME_VARIABLE)
    setting = f"export {HOME_VARIABLE}={shlex.quote(os.path.abspath(home))}\n" if home else ""
    return f"#!/bin/sh\n{directives}\n{setting}exec " + " \\\n    ".join(map(shlex.join, lines)) + "\n"


def _quoted(option: str) -> str:
    name, equals, value = option.partition("=")
    if not value.isprintable():
        raise UsageError(f"the value of {name} has a line break or a control character", "leave that out")
    plain = not re.search(r"""[\s#"'\\]""", value)
    return name + equals + (value if plain else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"')
