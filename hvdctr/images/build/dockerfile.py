"""A recipe as a Dockerfile for plain `docker build`."""

import json
import re

from hvdctr.images.build import steps
from hvdctr.images.build.recipe import Recipe, Step

_SPECIAL = r'["\\$]'  # within double quotes


def render(recipe: Recipe, base: str | None = None, settings: dict[str, str] | None = None) -> str:
    file = recipe.file
    recipe.base(settings or {})  # refuses a parameter that the recipe lacks
    lines = [f"# {file.description}"] if file.description else []
    origin = f"{recipe.path.name} by `hvdctr build --print-dockerfile`"
    lines.append(f"# Rendered from {origin}. Edit the recipe, not this file.")
    lines += [f"ARG {name}={_quoted(value)}" for name, value in (file.parameters | (settings or {})).items()]
    lines.append(f"FROM {base or file.base or f'debian:{file.bootstrap}'}")
    return "\n".join(lines) + "\n" + "".join(f"\n{_instruction(step)}\n" for step in file.steps)


def _instruction(step: Step) -> str:
    if step.env:
        return "ENV " + " \\\n    ".join(f"{name}={_expanding(value)}" for name, value in step.env.items())
    if step.files:
        paths = (re.sub(r"""[$'"\\]""", r"\\\g<0>", path) for path in (step.files.source, step.files.target))
        return f"COPY {json.dumps(list(paths), ensure_ascii=False)}"
    if step.run:  # the JSON form is the only one that holds several lines under every builder
        return f"RUN {json.dumps(['/bin/sh', '-ec', step.run.strip()], ensure_ascii=False)}"
    return "RUN " + " \\\n && ".join(steps.commands(step))


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w.:/-]+", text) else '"' + re.sub(_SPECIAL, r"\\\g<0>", text) + '"'


def _expanding(value: str) -> str:
    """Quote a value so that Docker expands the same variables in it as our builders do, and nothing else."""
    pattern = f"{steps.VARIABLE_USE.pattern}|(?P<special>{_SPECIAL})"
    return '"' + re.sub(pattern, lambda found: f"\\{found[0]}" if found["special"] else found[0], value) + '"'
