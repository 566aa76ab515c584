"""Proxies, and downloads that fail in passing."""

import email.utils
import itertools
import time

import httpx
import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images.sources import proxies, transfer
from tests.harness import registries
from tests.harness.registries import FakeRegistry
from tests.images.conftest import FILES

pytestmark = pytest.mark.usefixtures("docker_folder")


def test_a_link_that_has_expired_is_asked_for_again(fake, pull):
    with FakeRegistry(fake.image) as storage:
        refusals = iter([403, 401, 401])
        storage.trick = lambda exchange: (status := next(refusals, None)) and exchange.reply(status)
        fake.trick = lambda it: fake.big in it.path and it.reply(307, Location=storage.url + it.path)

        assert pull(fake.name) == FILES

    assert len(fake.headers_seen("Host", fake.big)) == 3


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("", "r.corp.test", False),
        ("other.test, *.corp.test", "r.corp.test", True),
        (".corp.test", "corp.test", True),
        ("corp.test", "notcorp.test", False),
        ("fd00::/8,[::1],10.0.0.0/8", "10.1.2.3:5000", True),
        ("r.test:5000", "r.test:5000", True),
        ("r.test:5000", "r.test", False),
        ("*", "r.test", True),
        ("", "127.0.0.1:5000", True),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, host, direct):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", no_proxy)

    assert proxies.proxy_for(httpx.URL(f"https://{host}/v2/")) == (None if direct else "http://proxy.test:3128")


def test_passing_failures_are_tried_again_with_longer_pauses(fake, pull, pauses):
    statuses = iter([500, 502, 503, 504])
    fake.trick = lambda exchange: (status := next(statuses, None)) and exchange.reply(status)

    assert pull(fake.name) == FILES
    assert len(pauses) == 4
    assert all(later > earlier for earlier, later in itertools.pairwise(pauses))


def test_retry_after_is_obeyed(fake, pull, pauses):
    waits = iter(["7", email.utils.formatdate(time.time() + 60, usegmt=True)])
    fake.trick = lambda exchange: (wait := next(waits, None)) and exchange.reply(429, Retry_After=wait)

    assert pull(fake.name) == FILES
    assert pauses[0] == 7
    assert 30 < pauses[1] <= 60


def test_docker_hubs_pull_limit_is_named_at_once(fake, pull, pauses):
    said = b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "You have reached your pull rate limit."}]}'
    fake.trick = lambda exchange: exchange.reply(429, said)

    with pytest.raises(HvdctrError, match="refuses more pulls") as raised:
        pull(fake.name)

    assert ("docker login" in raised.value.fix, pauses) == (True, [])


@pytest.mark.parametrize("ranges", [True, False], ids=["resumed", "server ignores Range"])
def test_a_broken_download_goes_on(fake, pull, ranges):
    cuts = iter([20_000] * 10 if ranges else [20_000, 90_000, 5])
    fake.trick = lambda exchange: fake.big in exchange.path and fake.serve_plainly(exchange, next(cuts, None), ranges)

    assert pull(fake.name) == FILES
    starts = range(20_000, 200_001, 20_000) if ranges else (20_000, 90_000, 90_000)
    assert fake.headers_seen("Range", fake.big) == [None, *(f"bytes={start}-" for start in starts)]


def test_a_stalled_download_goes_on(fake, pull, monkeypatch):
    monkeypatch.setattr(transfer, "TIMEOUT", httpx.Timeout(0.5))

    def stall(exchange):
        if fake.big in exchange.path and "Range" not in exchange.headers:
            fake.serve_plainly(exchange, cut=1000)
            return exchange.rfile.read(1) == b""
        return False

    fake.trick = stall

    assert pull(fake.name) == FILES


def test_nothing_listens(pull):
    with pytest.raises(HvdctrError, match=r"cannot reach 127\.0\.0\.1.*refused"):
        pull(f"127.0.0.1:{registries.free_port()}/x")


def test_a_transfer_that_breaks_without_words_is_named_by_its_kind():
    def pieces():
        yield b"some"
        raise httpx.ReadError("")

    response = httpx.Response(200, content=pieces(), request=httpx.Request("GET", "https://r.test/v2/"))

    with pytest.raises(transfer.Transient, match="broke off: ReadError"):
        list(transfer.body(response))
