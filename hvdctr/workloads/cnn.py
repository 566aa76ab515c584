"""`bench cnn`: runs the user's tf_cnn_benchmarks, with the flags that Horovod and this device need."""

import io
import os
import re
import runpy
import sys
from typing import List, Optional, Sequence

from . import notes
from .frameworks.horovod import quieten

_SCRIPT = "tf_cnn_benchmarks.py"
_FOR_HOROVOD = {"variable_update": "horovod"}
_FOR_CPUS = {"device": "cpu", "data_format": "NHWC", "horovod_device": "cpu", "local_parameter_device": "cpu"}


def find(named: str) -> Optional[str]:
    """The script, from its own path or from that of a folder of the checkout."""
    below = [_SCRIPT, f"tf_cnn_benchmarks/{_SCRIPT}", f"scripts/tf_cnn_benchmarks/{_SCRIPT}"]
    return next(filter(os.path.isfile, [named, *(os.path.join(named, each) for each in below)]), None)


def value_of(name: str, parameters: Sequence[str]) -> Optional[str]:
    found = None
    for word, following in zip(parameters, [*parameters[1:], ""]):
        flag, equals, value = word.partition("=")
        if flag in (f"-{name}", f"--{name}"):
            found = value if equals else following
    return found


def completed(parameters: Sequence[str], has_gpu: bool) -> List[str]:
    """The user's flags with our defaults. Ours come first, so that the user's win even from a --flagfile."""
    on_cpu = (value_of("device", parameters) or ("gpu" if has_gpu else "cpu")).lower() == "cpu"
    wanted = dict(_FOR_HOROVOD, **(_FOR_CPUS if on_cpu else {}))
    ours = [f"--{name}={value}" for name, value in wanted.items() if value_of(name, parameters) is None]
    return [*ours, *parameters]


class _Output(io.TextIOBase):
    """Every rank prints the same table and a total. This keeps the total, and shows the rest on one rank."""

    def __init__(self, shown: bool) -> None:
        self._shown, self._held = shown, ""
        self.total: Optional[float] = None

    def write(self, text: str) -> int:
        *lines, self._held = (self._held + text).split("\n")
        for line in lines:
            total = re.fullmatch(r"total images/sec: (\S+)", line)
            if total:
                self.total = float(total.group(1))
            elif self._shown and line.strip("-"):
                print(line, file=sys.__stdout__, flush=True)
        return len(text)


def run(script: str, parameters: Sequence[str] = ()) -> None:
    path = find(script)
    if not path:
        sys.exit(f"there is no {_SCRIPT} at {os.path.abspath(script)}: --mount the checkout, or use --sync-source")
    quieten()
    import horovod.tensorflow as hvd
    import tensorflow as tf

    tf.compat.v1.logging.set_verbosity(tf.compat.v1.logging.ERROR)
    hvd.init()
    words = completed(parameters, bool(tf.config.experimental.list_physical_devices("GPU")))
    about = {"ranks": hvd.size(), "tensorflow": tf.__version__, "script": path, "parameters": words}
    sys.argv = [path, *words]
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    sys.stdout = output = _Output(shown=hvd.rank() == 0)
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    notes.send(about=about, total=output.total)
