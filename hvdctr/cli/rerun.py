"""hvdctr rerun"""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.jobs import history
from hvdctr.settings import bench_flags, layering, mpirun_flags, values
from hvdctr.settings.flags import Parsed, Use
from hvdctr.settings.launch_flags import FLAGS

_HELP = """\
Usage: hvdctr rerun [NAME] [OPTIONS] [COMMAND...]

  Run a job again, with today's code: the job of that name, or the last one that was started from this folder.

  The options are those of the command that started it, and take the place of the ones that it had. So does a command,
  which goes after -- if no option comes before it; a benchmark takes none. A named job's new run is called NAME-2,
  then NAME-3.

Examples:
    hvdctr rerun
    hvdctr rerun mine -H a:4,b:4 --pip einops
    hvdctr rerun -- python train.py --epochs 1"""


def rerun(words: Sequence[str]) -> None:
    name = words[0] if words and not words[0].startswith("-") else None
    words = words[1:] if name else words
    if list(words[:1]) in (["-h"], ["--help"]):
        print(_HELP)
        return
    line = _line_of(name)
    uses = {key: [Use(name, tuple(rest)) for name, *rest in each] for key, each in line.settings.items()}
    earlier = Parsed(uses, tuple(line.command))
    if line.name:
        earlier = replace(earlier, given=uses | {"name": [Use("--name", (_next_name(line.name),))]})
    _go_to(line.folder)
    if line.verb == "launch":
        from hvdctr.cli import launch

        new = bench_flags.parse_rerun(earlier, words, FLAGS) if "bench" in earlier else mpirun_flags.parse(words)
        if "help" in new:
            print(_HELP)
        else:
            launch.carry_out(_said(layering.overriding(new, earlier, FLAGS)), is_rerun=True)
    else:
        from hvdctr.cli import submit

        submit.carry_out(line.verb, _said(submit.changed_line(line.verb, earlier, words)))


def _line_of(name: str | None) -> history.Line:
    if name:
        from hvdctr.jobs import records

        if not re.fullmatch(r"[\w-]+", name) or not (history.load(name, "") or records.exists(name)):
            fix = "`hvdctr list` shows the names; leave it out for the last job from here, and put -- before a command"
            raise HvdctrError(f"there is no job named {name}", fix)
    if line := history.load(name, values.current_folder()):
        return line
    if name:
        raise HvdctrError(f"the command line of {name} was not kept", "start it once more with launch or submit")
    raise HvdctrError(
        "no job has been started from this folder", "go to the folder of one, or name one of `hvdctr list`"
    )


def _next_name(name: str) -> str:
    """The earlier run keeps its name, and so its log."""
    from hvdctr.jobs import records

    found = re.fullmatch(r"(.+)-([0-9]{1,4})", name)
    stem, last = (found[1], int(found[2])) if found and records.exists(found[1]) else (name, 1)
    names = (f"{stem[:34]}-{number}" for number in itertools.count(last + 1))
    return next(each for each in itertools.chain([name], names) if not records.exists(each))


def _go_to(folder: str) -> None:
    if not os.path.isdir(folder):
        raise HvdctrError(f"that job was started from {folder}, which is gone", "start it with launch or submit")
    os.chdir(folder)
    os.environ["PWD"] = folder


def _said(given: Parsed) -> Parsed:
    what = shlex.join(given.command) or "the job"
    report.note(report.printable(f"running {what} again" + (f", as {name}" if (name := given.text("name")) else "")))
    return given
