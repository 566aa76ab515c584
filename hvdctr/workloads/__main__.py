"""python3 -m hvdctr_workloads NAME SETTINGS, where the settings are the arguments of that module's `run`, in JSON."""

import sys

if __name__ == "__main__":
    del sys.path[0]  # the user's folder, whose random.py would hide Python's
    import importlib
    import json

    importlib.import_module(f".{sys.argv[1]}", __package__).run(**json.loads(sys.argv[2]))
