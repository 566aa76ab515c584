import os
import sys
from pathlib import Path

import pytest

from hvdctr.jobs import records
from tests.harness import needs
from tests.harness.command import output

# What bash does on Tab, with the script that hvdctr gives it.
TAB = """
eval "$(hvdctr --show-completion)"
COMP_WORDS=(hvdctr "$@") COMP_CWORD=$#
$(complete -p hvdctr | cut -d' ' -f5) hvdctr
echo "${COMPREPLY[*]}"
"""


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("lau", "launch"),
        ("launch -np 2 --sync-s", "--sync-source"),
        ("launch --image ngc", "ngc-tf1 ngc-tf2"),
        ("launch python train.py --sync-s", ""),
        ("submit slurm --qos high --par", "--partition"),
        ("logs m", "mine"),
    ],
)
def test_tab_in_bash(line, offered):
    records.create(records.Record("mine", "ssh", ["true"]))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    assert output(needs.program("bash"), "-c", TAB, "bash", *line.split(" "), env=env).strip() == offered
