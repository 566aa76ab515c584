"""A job file's command means what it would in a shell."""

import random
import subprocess

import pytest

from hvdctr.settings import shell_lines


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "python train.py \\\n  --epochs 3 \\\n  --name 'a b'\n",
            ["python", "train.py", "--epochs", "3", "--name", "a b"],
        ),
        ("# ours\npython t.py a#b  # don't\n", ["python", "t.py", "a#b"]),
        ("python -c 'a; b\n$c' x~", ["python", "-c", "a; b\n$c", "x~"]),
    ],
)
def test_a_plain_command_needs_no_shell(text, words):
    assert shell_lines.command(text) == tuple(words)


@pytest.mark.parametrize(
    "text",
    ["a && b", "a\nb", "a | tee log", "a $HOME", 'a "$HOME"', "a *.csv", "a ~/data", "N=1 a", "cd src", "a >log"],
)
def test_any_other_gets_one(text):
    assert shell_lines.command(text) == ("sh", "-c", text)


def test_what_only_bash_reads_gets_bash():
    assert shell_lines.command("source env/bin/activate && a")[0] == "bash"


@pytest.mark.parametrize("text", ["a && b (1,2)", "a 'b", "a &&"])
def test_what_a_shell_would_refuse_is_refused_now(text):
    with pytest.raises(ValueError, match=r"(?i)syntax|unexpected"):
        shell_lines.command(text)


def test_words_are_split_as_a_shell_splits_them():
    chance, pieces = random.Random(4), ["a", "b", " ", " ", "'", '"', "\\", "\n", "\\\n", "#", "=", "~", "$", ";", "\t"]
    texts = {"show " + "".join(chance.choices(pieces, k=chance.randint(1, 8))) for _ in range(1500)}
    plain = {text: words for text in sorted(texts) if (words := shell_lines.plain_words(text))}
    script = 'show() { for word; do printf "<%s>" "$word"; done; }; for text; do eval "$text"; printf "\\0"; done'

    said = subprocess.run(["sh", "-c", script, "sh", *plain], capture_output=True, text=True).stdout

    assert len(plain) > 200
    assert dict(zip(plain, said.split("\0"), strict=False)) == {
        text: "".join(f"<{each}>" for each in words[1:]) for text, words in plain.items()
    }
