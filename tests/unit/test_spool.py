import os
import random
import threading

from hvdctr.launch.output.spool import Spool


def test_a_writer_does_not_wait_for_a_reader_that_is_away():
    read_end, write_end = os.pipe()
    spool, data = Spool(write_end), random.Random(1).randbytes(3 << 20)

    spool.put(data)

    with open(read_end, "rb") as stream:
        assert stream.read(len(data)) == data


def test_past_the_limit_nothing_is_lost_or_reordered():
    chance = random.Random(2)
    read_end, write_end = os.pipe()
    spool, pieces = Spool(write_end, 100_000), [chance.randbytes(chance.randint(1, 150_000)) for _ in range(60)]

    threading.Thread(target=lambda: list(map(spool.put, pieces)), daemon=True).start()

    with open(read_end, "rb") as stream:
        assert stream.read(sum(map(len, pieces))) == b"".join(pieces)


def test_once_hurried_it_gives_up_on_a_stuck_reader():
    spool = Spool(os.pipe()[1])
    spool.put(bytes(1 << 20))

    spool.hurry(0.01)

    assert spool.drain() > 0
