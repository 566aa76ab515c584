"""Reaching the agent in a worker through its host's."""

import json
import os
import subprocess
import time

from hvdctr.remote.common import reaper
from hvdctr.remote.common.session import Session
from hvdctr.remote.host import relay, workers

PORT = 12345


def test_a_worker_that_ends_before_it_has_started_an_agent_is_not_waited_for():
    shared, timeout = workers.folder_of(PORT) / "shared", 30
    shared.mkdir(parents=True)
    for name in (relay.TO_AGENT, relay.FROM_AGENT, relay.NEW_AGENT):
        os.mkfifo(shared / name)
    (shared.parent / "log").write_text("its last words\n")
    began = time.monotonic()

    with subprocess.Popen(["sleep", "1"]) as keeper:
        record = {"format": workers.RECORD_FORMAT, "keeper": reaper.identity(keeper.pid)}
        (shared.parent / "record.json").write_text(json.dumps(record))
        said = relay.run(Session(-1, -1), PORT, timeout, 0)

    assert said == "its last words"
    assert time.monotonic() < began + timeout
