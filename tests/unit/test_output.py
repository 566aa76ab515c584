import io
import random
import time

import pytest

from hvdctr.remote.monitor.printer import Printer


def printed(*actions):
    stream = io.BytesIO()
    printer = Printer({"stdout": stream})
    for action in actions:
        if action == "wait":
            printer.release(at_once=True)
        else:
            printer.feed((action[0], "stdout"), action[1])
    printer.finish()
    return stream.getvalue()


def test_lines_stay_whole_however_they_arrive():
    chance = random.Random(7)
    lines = {rank: [b"x" * chance.randint(0, 9) + b"%d" % rank for _ in range(200)] for rank in range(3)}
    left = {rank: b"\n".join(each) + b"\n" for rank, each in lines.items()}
    pieces = []
    while any(left.values()):
        rank, size = chance.randrange(3), chance.randint(1, 30)
        pieces.append((rank, left[rank][:size]))
        left[rank] = left[rank][size:]

    result = printed(*pieces).splitlines()

    assert {rank: [line[4:] for line in result if line.startswith(b"[%d] " % rank)] for rank in lines} == lines


def test_an_unfinished_line_is_shown_and_goes_on():
    assert printed((0, b"loading"), "wait", (0, b" done\n")) == b"[0] loading done\n"


def test_another_rank_breaks_an_unfinished_line():
    assert printed((0, b"a"), "wait", (1, b"b\n"), (0, b"c")) == b"[0] a\n[1] b\n[0] c\n"


@pytest.mark.parametrize(
    ("before", "unfinished", "seconds", "is_shown"),
    [
        (1, b"12", 0.1, False),
        (1, b"12", 1, True),
        (999, b"12", 1, False),
        (999, b"12", 6, True),
        (999, b"1%\r", 1, True),
    ],
)
def test_a_line_that_was_cut_off_a_flood_waits_longer_for_its_end(monkeypatch, before, unfinished, seconds, is_shown):
    stream = io.BytesIO()
    printer = Printer({"stdout": stream})
    monkeypatch.setattr(time, "monotonic", lambda: 100)
    printer.feed((0, "stdout"), b"line\n" * before + unfinished)

    monkeypatch.setattr(time, "monotonic", lambda: 100 + seconds)
    printer.release()

    assert stream.getvalue().endswith(unfinished) == is_shown


def test_a_progress_bar_is_redrawn_with_its_tag():
    assert printed((0, b"1%\r"), "wait", (0, b"2%\r3%\r\n")) == b"[0] 1%\r[0] 2%\r[0] 3%\r\n"


def test_mpiruns_own_words_and_odd_bytes_pass():
    assert printed((None, b"from mpirun\n"), (2, b"\xff\0\n")) == b"from mpirun\n[2] \xff\0\n"


def test_a_line_that_is_reworded_away_leaves_nothing():
    stream = io.BytesIO()
    printer = Printer({"stderr": stream}, reword=lambda _: b"")

    printer.feed((None, "stderr"), b"noise\n")
    printer.finish()

    assert stream.getvalue() == b""
