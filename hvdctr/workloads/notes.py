"""How a rank tells hvdctr what it has found: a line of JSON, on a FIFO that the ranks of a host share."""

import fcntl
import json
import os
from typing import Any, Dict, List

VARIABLE = "HVDCTR_NOTES"
Note = Dict[str, Any]


def send(**fields: Any) -> None:
    # The launcher's rank is known without hvd.init(), and equals Horovod's except in elastic jobs.
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("HOROVOD_RANK") or os.environ["RANK"])
    with open(os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_NONBLOCK), "wb") as stream:
        os.set_blocking(stream.fileno(), True)
        fcntl.flock(stream, fcntl.LOCK_EX)  # a pipe keeps only short writes whole
        stream.write(b"\n" + json.dumps(dict(fields, rank=rank)).encode() + b"\n")


class Reader:
    """Turns bytes from the hosts' FIFOs, which may end mid-line, into notes that name their host."""

    def __init__(self) -> None:
        self._held: Dict[str, bytes] = {}

    def feed(self, host: str, data: bytes) -> List[Note]:
        *lines, self._held[host] = (self._held.get(host, b"") + data).split(b"\n")
        found = []
        for line in filter(None, lines):
            try:
                found.append(dict(json.loads(line.decode()), host=host))
            except ValueError:  # its rank was killed while it wrote
                continue
        return found
