"""A host's part in passing an image on, when that goes wrong."""

import errno
import socket

import pytest

from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import LOCAL
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import network
from hvdctr.remote.common.session import Session
from hvdctr.remote.host import sharing


def test_a_host_that_found_no_free_port_can_stop_serving():
    """The controller has every host do that, before it sends the image to each one itself."""
    with socket.create_server(("127.0.0.1", 0)) as taken, Fleet(ConnectOptions()) as fleet:
        agent, port = fleet.to_host(LOCAL), taken.getsockname()[1]
        with pytest.raises(HvdctrError, match="no port is free"):
            agent.call(network.listen, "token", (port, port))

        agent.call(network.stop_serving)


def test_a_quota_that_allows_no_new_file_is_named(monkeypatch):
    def over_quota(path):
        raise OSError(errno.EDQUOT, "Disk quota exceeded", str(path))

    monkeypatch.setattr(sharing, "locked", over_quota)
    monkeypatch.setattr(Session, "upload", lambda _: iter([b"x"]))

    with pytest.raises(OSError, match=r"Disk quota exceeded.*image\.sqsh"):
        sharing.fetch(Session(-1, -1), sharing.Load("image.sqsh", "digest", 1), None, 0)
