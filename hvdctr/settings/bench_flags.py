"""The benchmarks' own flags, which go beside `launch`'s."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hvdctr.core.errors import UsageError
from hvdctr.settings import flags
from hvdctr.settings.flags import Flag, Parsed, Use, one_of, section
from hvdctr.workloads import cnn
from hvdctr.workloads.models import MODELS

ABOUT = {
    "synthetic": "Train ResNet-50 on random data: images a second, by rank and as ranks are added.",
    "cnn": "Run your checkout of tensorflow/benchmarks. Options that are not listed here are its own.",
    "allreduce": "Time and check the allreduce by message size, and name the slowest link.",
    "convergence": "Check that training on all ranks gives the weights that one rank would get.",
}
_BATCH = Flag("batch-size", "--batch-size", "N", "For each rank. Default: 32.")
_OWN = {
    "synthetic": [
        Flag("model", "--model", "NAME", "resnet50, the default on GPUs; or small, the default on CPUs."),
        _BATCH,
        Flag("fp16", "--fp16", "", "Compute and exchange in float16, with float32 weights."),
        Flag("xla", "--xla", "", "Let XLA compile the step."),
        Flag("warmup", "--warmup", "STEPS", "Steps that are not timed. Default: 10."),
        Flag("steps", "--steps", "N", "Steps in a timed round. Default: 10."),
        Flag("rounds", "--rounds", "N", "Default: 5."),
        Flag("scaling", "--scaling", "", "Also run on 1, 2, 4... ranks, and give the efficiency."),
        Flag("plot", "--plot", "FILE.svg", "With --scaling: plot it."),
    ],
    "cnn": [
        Flag("script", "--script", "PATH", "tf_cnn_benchmarks.py or its checkout. Default: that of --sync-source.")
    ],
    "allreduce": [
        Flag("min-size", "--min-size", "BYTES", "Sizes grow fourfold from this. Default: 4."),
        Flag("max-size", "--max-size", "BYTES", "As in 64M. Default: 256M on GPUs, 16M on CPUs."),
        Flag("iterations", "--iterations", "N", "For each size. Default: 3 to 100, as fit in half a second."),
        Flag("links", "--links", "", "Time the links one by one, which is the default.", negations="--no-links"),
    ],
    "convergence": [
        Flag("steps", "--steps", "N", "Default: 100."),
        _BATCH,
        Flag("tolerance", "--tolerance", "SHARE", "Of the distance that the weights travel. Default: 1e-4."),
    ],
}
_RESULT = [
    Flag("json", "--json", "", "Print the result as JSON."),
    Flag("save", "--save", "FILE", "Also write the result there, as JSON."),
]
_NOT_FOR_A_BENCHMARK = ("audit", "check-build", "json", "stdin")
_MOST = {"batch-size": 1 << 16, "warmup": 10_000, "steps": 10_000, "rounds": 1000, "iterations": 100_000}


def own(name: str) -> list[Flag]:
    return section("The benchmark", *_OWN[name], *_RESULT)


def beside(name: str, table: Sequence[Flag]) -> list[Flag]:
    return [*own(name), *(flag for flag in table if flag.key not in _NOT_FOR_A_BENCHMARK)]


def parse(name: str, words: Sequence[str], table: Sequence[Flag]) -> Parsed:
    """Parse a benchmark's line. Its name is kept as `bench`, and tf_cnn_benchmarks' options as `parameters`."""
    table = beside(name, table)
    words, theirs = _without_theirs(words, table) if name == "cnn" else (words, [])
    given = _parse_as_launch(words, table)
    if given.command and name != "cnn":
        raise _runs_no_command(name, given.command[0])
    return _as_benchmark(name, given, theirs)


def _parse_as_launch(words: Sequence[str], table: Sequence[Flag]) -> Parsed:
    from hvdctr.settings import mpirun_flags  # which is slow to load

    return flags.parse(table, words, mpirun_flags.flag)


def parse_rerun(
    earlier: Parsed,
    words: Sequence[str],
    table: Sequence[Flag],
    parse_options: Callable[[Sequence[str], Sequence[Flag]], Parsed] = _parse_as_launch,
    other: Callable[[str], Flag | None] = lambda _: None,
) -> Parsed:
    """Parse the words of a benchmark's rerun. tf_cnn_benchmarks' options are added to the earlier ones.

    If it was submitted, `parse_options` is the scheduler's parser, and `other` knows the flags that its table lacks.
    """
    name = earlier.text("bench") or ""
    table = beside(name, table)
    words, theirs = _without_theirs(words, table, other) if name == "cnn" else (words, [])
    given = parse_options(words, table)
    command = ("bench",) if "bench" in given else given.command
    if command and not (name == "cnn" and command[0].startswith("-")):
        raise _runs_no_command(name, command[0])
    return _as_benchmark(name, given, [*parameters(earlier), *theirs])


def _runs_no_command(name: str, word: str) -> UsageError:
    return UsageError(f"bench {name} runs no command of yours, such as {word!r}", "leave it out")


def _as_benchmark(name: str, given: Parsed, theirs: Sequence[str]) -> Parsed:
    more = {"bench": [Use("bench", (name,))], "parameters": [Use("parameters", (*theirs, *given.command))]}
    return replace(given, given=given.given | more, command=())


def _without_theirs(
    words: Sequence[str], table: Sequence[Flag], other: Callable[[str], Flag | None] = lambda _: None
) -> tuple[list[str], list[str]]:
    """Split our options from tf_cnn_benchmarks', which are the unknown long ones and their values."""
    known = {each: flag for flag in table for each in flag.words}
    ours, theirs, rest = [], [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        spelling, equals, _ = rest[0].partition("=")
        flag = known.get(spelling) or other(spelling + equals)
        if flag or not spelling.startswith("--"):
            has_state = bool(rest[1:]) and rest[1].lower() in (flags.ON, flags.OFF)  # as a scheduler's switch may
            values = len(flag.values.split()) if flag and flag.values else has_state
            count = 1 + max(values - bool(equals), 0)
            ours += rest[:count]
        else:
            count = 2 if not equals and rest[1:] and not re.match(r"-\D", rest[1]) else 1
            theirs += rest[:count]
        del rest[:count]
    return ours + rest, theirs


def parameters(given: Parsed) -> tuple[str, ...]:
    return given.given["parameters"][0].values


def settings(name: str, given: Parsed, checkout: str | None) -> dict[str, Any]:
    """The arguments of the workload's `run`. `checkout` is where --sync-source puts its repository."""
    if name == "cnn":
        return _cnn_settings(given, checkout)
    found: dict[str, Any] = {key: given.number(key, most) for key, most in _MOST.items()}
    found |= {key: given.switch(key) for key in ("fp16", "xla", "links") if key in given}
    found |= {key: given.last(key, _bytes) for key in ("min-size", "max-size")}
    found["model"] = given.last("model", one_of(*MODELS))
    if found["max-size"] and (found["min-size"] or 0) > found["max-size"]:
        raise UsageError("--min-size is above --max-size", "swap them")
    return {key.replace("-", "_"): value for key, value in found.items() if value is not None}


def _cnn_settings(given: Parsed, checkout: str | None) -> dict[str, Any]:
    if not (script := given.text("script") or checkout):
        fix = "name it with --script, or pass --sync-source https://github.com/tensorflow/benchmarks.git"
        raise UsageError("bench cnn needs a checkout of tensorflow/benchmarks", fix)
    for name, needed in (("variable_update", "horovod"), ("num_gpus", "1")):
        if (value := cnn.value_of(name, parameters(given))) not in (None, needed):
            fix = "leave it out: each rank has one GPU, and Horovod joins them. -np and the slots set their number"
            raise UsageError(f"--{name}={value} does not go with Horovod", fix)
    return {"script": script, "parameters": parameters(given)}


def _bytes(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,10}) ?(?:([KMG])I?)?B?", text.upper())
    size = int(found[1]) << 10 * " KMG".index(found[2] or " ") if found else 0
    if not 4 <= size <= 1 << 31 or size % 4:
        raise ValueError("a multiple of 4 bytes up to 2G, as in 4096 or 64M")
    return size


def limits(given: Parsed) -> dict[str, float]:
    """The arguments of the report."""

    def share(text: str) -> float:
        if not re.fullmatch(r"[0-9]*\.?[0-9]+(e-?[0-9]+)?", text.lower()) or not 0 < float(text) < 1:
            raise ValueError("a number between 0 and 1, as in 1e-3")
        return float(text)

    return {"tolerance": tolerance} if (tolerance := given.last("tolerance", share)) else {}
