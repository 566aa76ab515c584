"""What a job's own code uses, as far as its text tells. Nothing is imported or run."""

import contextlib
import os
import re
from typing import Iterator, List, Sequence, Set

_MOST_FILES, _MOST_BYTES = 200, 1 << 20
_IMPORT = r"(?m)^[ \t]*(?:import|from)[ \t]+(?:[\w.]+,[ \t]*)*"
_IN_PYTHON = {
    **{name: rf"{_IMPORT}{name}\b" for name in ("horovod", "mpi4py", "torch", "jax", "tensorflow")},
    "lightning": rf"{_IMPORT}(?:pytorch_)?lightning\b",
    "accelerate": rf"{_IMPORT}(?:accelerate|transformers)\b",
    "torch.distributed": r"\btorch\.distributed\b|\binit_process_group\b",
    "jax.distributed": r"\bjax\.distributed\b",
    "MultiWorkerMirroredStrategy": r"\bMultiWorkerMirroredStrategy\(",
    "own cluster": r"""["']TF_CONFIG["']\] *=[^=]|\b(?!TFConfig|TPU)\w+ClusterResolver\(""",
    "trainer": r"\b(?:Trainer|Fabric|LightningCLI)\(",
    "one device": r"\bdevices *= *1\b",
    "num_nodes": r"\bnum_nodes\b|\s--config\b|\b(?:Trainer|Fabric)\([^()]*\*\*",
}
_IN_A_SHELL = {
    "own launcher": r"\btorchrun\b|\btorch\.distributed\.(?:run|launch)\b|\baccelerate +launch\b|(?m:^ *deepspeed )",
    "own hosts": r"--nnodes?\b|--num[_-]machines\b|--config[_-]file\b|--hostfile\b",
}
_COMMENT = re.compile(r"(?m)(?:^|\s)#.*")
_MODULES = re.compile(r"(?m)^[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^)]*\)|.*)")


def uses(command: Sequence[str], folder: str, python_path: Sequence[str]) -> List[str]:
    """The names of the patterns above that occur in the command's scripts, or in the modules that lie beside them."""
    shell = " ".join(command)
    shell += "".join(f"\n{_text(path)}" for path in _named(shell, folder, "sh"))
    scripts = list(_named(shell, folder, "py"))
    roots = list(dict.fromkeys([*map(os.path.dirname, scripts), folder, *python_path]))
    for module in re.findall(r"\s-m +([\w.]+)", shell):
        scripts += _files(roots, f"{module}.__main__")
    python = "\n".join([re.sub(r"; *| -c ", "\n", shell), *_with_imports(scripts, roots)])
    found = [name for name, pattern in _IN_PYTHON.items() if re.search(pattern, python)]
    return found + [name for name, pattern in _IN_A_SHELL.items() if re.search(pattern, shell)]


def _named(line: str, folder: str, ending: str) -> Iterator[str]:
    words = dict.fromkeys(re.split(r"""[\s\0'";&|=]+""", line))
    return (os.path.join(folder, word) for word in words if word.endswith(f".{ending}"))


def _text(path: str) -> str:
    """Without its comments; nothing unless it is a plain file."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as stream:
            return _COMMENT.sub("", os.fsdecode(stream.read(_MOST_BYTES)).lstrip("\ufeff"))
    return ""


def _files(roots: Sequence[str], module: str) -> List[str]:
    """Those that are run when a module is imported, with its packages'."""
    parts = module.split(".")
    stems = [os.path.join(root, *parts[: count + 1]) for root in roots for count in range(len(parts))]
    return [path for stem in stems for path in (f"{stem}.py", f"{stem}/__init__.py") if os.path.isfile(path)]


def _with_imports(scripts: List[str], roots: Sequence[str]) -> Iterator[str]:
    pending, seen = list(scripts), set(scripts)
    tried: Set[str] = set()
    for path in pending:
        text = _text(path)
        yield text
        for dots, package, names in _MODULES.findall(text) if len(seen) < _MOST_FILES else ():
            places = [os.path.join(os.path.dirname(path), *[".."] * (len(dots) - 1))] if dots else roots
            for name in re.findall(r"(?:^|[(,])\s*([\w.]+|\*)", names):
                module = f"{package}.{name}".strip(".")
                if dots or module not in tried:
                    tried.add(module)
                    new = [each for each in map(os.path.normpath, _files(places, module)) if each not in seen]
                    seen.update(new)
                    pending += new
