"""The entry point of the pods' program: which part this process plays, and how its failure is told."""

import os
import sys

from .. import messages
from ..common.errors import HvdctrError
from ..inspection import line
from . import GIVEN, REPLACE_ME, SOCKET, ending, launcher, worker
from .common import Settings, prepare, read_json, start_tensorboard


def main(role: str, *command: str) -> None:
    sigterm = ending.Sigterm(REPLACE_ME)
    if role == "board":  # `hvdctr tensorboard` asks this of the programs of earlier releases too
        sys.exit(start_tensorboard(command[0]).wait())
    if role == "connect":
        line.carry_stdio(str(SOCKET))
        return
    settings = Settings(**read_json(GIVEN / "settings.json"))
    prepare()
    try:
        if role == "launcher" or (role == "indexed" and os.environ["JOB_COMPLETION_INDEX"] == "0"):
            launcher.launch(settings, list(command), role == "indexed", sigterm)
            ending.leave_message("")
        else:
            worker.work(settings, list(command), sigterm)
    except HvdctrError as error:
        messages.show(error)
        last_line = error.detail.rpartition("\n")[2]
        summary = f"{error}: {last_line[:200]}" if last_line and " raised " not in error.fact else str(error)
        ending.leave_message(summary)
        sys.exit(error.exit_status)
