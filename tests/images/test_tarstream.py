import bz2
import gzip
import io
import lzma
import random
import tarfile

import pytest
import zstandard

from hvdctr.core.errors import HvdctrError
from hvdctr.images.layers.inflate import Damaged, inflated
from hvdctr.images.layers.tarstream import TarStream
from tests.harness.layers import entry, file, folder, hardlink, layer, symlink


def in_pieces(data, chance):
    at = 0
    while at < len(data):
        size = chance.choice((0, 1, 7, 511, 512, 513, 5000))
        yield data[at : at + size]
        at += size


def mend_checksum(data, start=0):
    data[start + 148 : start + 156] = b" " * 8
    data[start + 148 : start + 156] = b"%06o\0 " % sum(data[start : start + 512])


def read(chunks):
    tar = TarStream(iter(chunks))
    return [(each.path.rstrip(b"/"), each.mode, each.mtime, each.target, bytes(tar.read(each.size))) for each in tar]


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT], ids=["pax", "gnu"])
def test_we_read_what_tarfile_reads_however_the_bytes_arrive(form):
    chance = random.Random(9)

    def name():
        return "".join(chance.choices("abé =\n", k=chance.choice((1, 99, 100, 101, 300))))

    for _ in range(60):
        more = {"mode": chance.randrange(0o10000), "mtime": chance.choice((0, -5, 8**11, chance.randrange(2**32)))}
        content = chance.randbytes(chance.choice((0, 1, 512, 513)))
        entries = [file(name(), content, **more), folder(name()), symlink(name(), name()), hardlink(name(), name())]
        data = layer(*chance.sample(entries, 4), form=form)
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            expected = [(m.name.encode(), m.mode, m.mtime, m.linkname.encode(), content * m.isreg()) for m in tar]

        assert read(in_pieces(data, chance)) == expected


def test_damage_is_reported_and_never_crashes():
    chance, refusals = random.Random(10), 0
    sparse = file("s", b"1\n0\n3\n".ljust(512, b"\0") + b"abc")
    sparse[0].pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": "9"}
    sound = layer(file("n" * 150, xattrs={"user.a": "b"}), sparse, symlink("l", "t"))[:6144]
    assert read([sound])[1][4] == b"abc" + bytes(6)
    used = [at for at, byte in enumerate(sound) if byte]
    for _ in range(4000):
        data = bytearray(sound)
        at = chance.choice(used)
        data[at] = chance.choice(b"\0 -019\n=xLSg\x80\xff")
        start = at - at % 512
        if sound[start + 257 : start + 262] == b"ustar" and chance.random() < 0.8:  # let it past the checksum
            mend_checksum(data, start)
        try:
            tar = TarStream(iter([bytes(data)]))
            for member in tar:
                if member.size > len(data):
                    break
                assert len(tar.read(member.size)) == member.size
        except (Damaged, HvdctrError):
            refusals += 1
    assert refusals > 500


@pytest.mark.parametrize("mode", [b"-000001", b"000_644", b"0o00644", b"0000648"])
def test_a_number_is_octal_digits_alone(mode):
    data = bytearray(layer(file("f")))
    data[100:107] = mode
    mend_checksum(data)

    with pytest.raises(Damaged, match="malformed number"):
        read([bytes(data)])


def test_a_chain_of_extended_headers_counts_as_one():
    chain = (entry(tarfile.XHDTYPE, "x", b"13 k%07d=\n" % number) for number in range(2100))

    with pytest.raises(HvdctrError, match="extended tar header is past the limit"):
        read([layer(*chain, file("f"), form=tarfile.USTAR_FORMAT)])


@pytest.mark.parametrize("length", [100, 600, 1500])
def test_a_cut_archive_is_not_taken_for_a_whole_one(length):
    with pytest.raises(Damaged, match="cut short"):
        read([layer(file("f", b"x" * 2000))[:length]])


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress, lzma.compress, bz2.compress, bytes])
def test_streams_of_several_members_inflate_in_bounded_pieces(pack):
    chance = random.Random(11)
    parts = [chance.randbytes(3000), bytes(3 << 20), b"", b"end"]

    pieces = list(inflated(in_pieces(b"".join(map(pack, parts)), chance)))

    assert b"".join(pieces) == b"".join(parts)
    assert max(map(len, pieces)) <= 1 << 20
