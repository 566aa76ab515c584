"""A command that is written as one text, and is to mean what it would in a shell."""

import re
import shlex

from hvdctr.core import programs

# A word that a shell would only unquote, and what may stand between two such words on one line.
_WORD = re.compile(r"""(?![#~])(?:'[^']*'|"(?:[^"\\$`]|\\[^$`\n])*"|\\.|[^\s|&;<>()$`*?'"\\])+""", re.DOTALL)
_GAP = re.compile(r"(?:[ \t]|\\\n)*")
_BLANK_LINES = re.compile(r"(?:\s|\\\n|#.*)*")
_QUOTED = r"""('[^']*'|"(?:[^"\\]|\\.)*"|\\.)"""
# Nobody means the & in an address to send the program to the background.
_URL = re.compile(rf"""{_QUOTED}|\b[a-z][a-z0-9]*://[^\s'"$`;|<>()\\]*\w&\w[^\s'"$`;|<>()\\]*""")
_ONLY_IN_A_SHELL = re.compile(r"\w+=|(\.|cd|eval|exec|export|set|source|time|ulimit|umask)(\s|$)")
_BASH = re.compile(r"(?m)(^|[\s;&|(])(source|time|shopt|declare)\s|\[\[|[<>]\(|&>|<<<|pipefail")


def plain_words(text: str) -> list[str] | None:
    """The words of a single command that needs no shell."""
    rest, words = _after(_BLANK_LINES, text), []
    if _ONLY_IN_A_SHELL.match(rest):
        return None
    while found := _WORD.match(rest):
        words += shlex.split(re.sub(r"('[^']*'|\"(?:[^\"\\]|\\.)*\"|\\.)|\\\n", r"\1", found[0]))
        rest = _after(_GAP, rest[found.end() :])
    return None if _after(_BLANK_LINES, rest) else words


def _after(skipped: re.Pattern[str], text: str) -> str:
    return skipped.sub("", text, count=1)


def command(text: str) -> tuple[str, ...]:
    """The text's own words, or else a shell that runs it. Raises ValueError with what a shell would object to."""
    text = _URL.sub(lambda found: found[1] or shlex.quote(found[0]), text)
    if (words := plain_words(text)) is not None:
        return tuple(words)
    shell = "bash" if _BASH.search(text) else "sh"
    try:
        checked = programs.run([shell, "-n"], text)
    except FileNotFoundError:  # the image may have it
        return shell, "-c", text.strip()
    if checked.status and plain_words(re.sub("[()]", "_", text)):  # as in --layers (64,64)
        return tuple(plain_words(re.sub(rf"{_QUOTED}|[()]", lambda each: each[1] or f"\\{each[0]}", text)) or ())
    if checked.status:
        raise ValueError(checked.stderr.strip().splitlines()[0].split(": ", 2)[-1])
    return shell, "-c", text.strip()
