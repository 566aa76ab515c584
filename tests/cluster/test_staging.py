"""`images stage`, with a small image on hosts of its own."""

import json
import os
import re
import shutil

import pytest

from hvdctr import api
from tests.harness import cluster as harness
from tests.harness import hardware, needs
from tests.harness.command import refused
from tests.harness.layers import TestImage, file, layer

pytestmark = pytest.mark.xdist_group("staging")
NODES = ["n1", "n2", "n3", "n4"]
STAGED = ".cache/hvdctr/staged"


@pytest.fixture(scope="module")
def site(tmp_path_factory, bare_image):
    needs.need(not harness.unavailable(), harness.unavailable() or "")
    needs.runtime("bwrap")
    with harness.Cluster(tmp_path_factory.mktemp("staging"), ["login", *NODES]) as made:
        made.add("login", exposed=[bare_image.parent])
        for name in NODES:
            made.add(name, python=needs.python36() if name == "n2" else None)
        yield made


@pytest.fixture
def stage(site, bare_image):
    def stage(hosts, *more, image=bare_image, **options):
        done = site["login"].hvdctr(f"images stage {image} --runtime bwrap --json -H {hosts}", *more, **options)
        done.sources = done.stdout and [each["source"] for each in json.loads(done.stdout)["hosts"]]
        return done

    yield stage
    for host in site.hosts.values():
        host.run("sh", "-c", "rm -rf .cache /home/shared/*")
        assert not host.running("hvdctr-agent")


def is_unpacked(host):
    return len(list(host.path(".cache/hvdctr/trees").glob("*/bin/sh"))) == 1


def test_the_launcher_sends_the_image_once(site, stage, bare_image):
    before = site["login"].bytes_sent()

    assert stage("n[1-4]").sources == ["launcher", "n1", "n2", "n3"]

    assert 1 < (site["login"].bytes_sent() - before) / bare_image.stat().st_size < 1.2
    assert all(is_unpacked(site[name]) for name in NODES)
    assert stage("n[1-4]").sources == [None] * 4


def test_hosts_that_have_the_image_serve_the_others(stage):
    stage("n2,n4")

    done = stage("n[1-4]")

    assert done.sources == ["n2", None, "n4", None]
    assert "sending" not in done.stderr


def test_a_shared_file_is_not_sent(site, stage, bare_image):
    site["login"].run("cp", bare_image, "/home/shared/bare.sqsh")

    assert stage("n1,n2", image="/home/shared/bare.sqsh").sources == ["file", "file"]
    assert not site["n1"].path(STAGED).exists()


def test_a_shared_home_gets_one_copy_and_one_tree(site, stage):
    done = stage("n[1-4]", env={"HVDCTR_HOME": "/home/shared/state"})

    assert (done.stderr.count("sending"), done.stderr.count("unpacking")) == (1, 1)
    assert len(list(site.shared.glob("state/cache/trees/*/bin/sh"))) == 1


def test_hosts_with_different_drivers_share_no_tree(site, stage):
    shared = {"HVDCTR_HOME": "/home/shared/state"}
    with hardware.nvidia_driver(site["n1"], "570.86.10"), hardware.nvidia_driver(site["n2"], "570.86.15"):
        stage("n1,n2", env=shared)

    assert len(list(site.shared.glob("state/cache/trees/*/bin/sh"))) == 2
    site["login"].hvdctr("images prune -H n3", env=shared)
    assert not list(site.shared.glob("state/cache/trees/*/bin"))


def test_two_stagings_in_opposite_orders(site, stage, bare_image):
    line = f"hvdctr images stage {bare_image} --runtime bwrap -H"

    site["login"].run("sh", "-c", f"{line} n1,n2,n3,n4 & {line} n1,n4,n3,n2 && wait $!")

    assert all(is_unpacked(site[name]) for name in NODES)


def test_a_damaged_copy_is_not_taken(site, stage):
    stage("n1")
    with next(site["n1"].path(STAGED).glob("*.sqsh")).open("r+b") as stream:
        stream.seek(100_000)
        stream.write(b"damage")

    done = stage("n1,n2")

    assert "n2: no image came from n1: its copy is damaged" in done.stderr
    assert done.sources == [None, "launcher"]


def test_hosts_that_cannot_reach_each_other_are_each_sent_it(site, stage, bare_image):
    with site["n2"].firewall("22"):
        launch = site["login"].hvdctr(f"launch --image {bare_image} --runtime bwrap -H n1,n2 true", status=1)
        assert stage("n1,n2").sources == ["launcher", "launcher"]

    refused(launch, "n2 cannot be reached from n1", "--port-range")
    assert "sending" not in launch.stderr  # a job that cannot run is refused before the wait


def test_a_port_range_is_kept_to(site, stage):
    with site["n1"].firewall("22, 20000-20003"), site["n2"].firewall("22, 20000-20003"):
        assert stage("n1,n2", "--port-range=20000-20003").sources == ["launcher", "n1"]


@pytest.mark.fault(24)
def test_a_host_without_room_is_named_and_keeps_no_part(site, stage):
    with site["n2"].small_disk(f"{harness.HOME}/.cache", "1m"):
        done = stage("n[1-3]", status=1)
        assert not list(site["n2"].path(STAGED).glob("*.sqsh"))

    refused(done, "error: n2: ", "the image needs about")
    assert len(re.findall("error:", done.stderr)) == 1


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_transfer_that_broke_off_goes_on(site, stage, bare_image, is_damaged):
    login, size = site["login"], bare_image.stat().st_size
    slow = f"tc qdisc add dev {login.interface} root tbf rate 40mbit burst 64k latency 1s"
    with (
        login.changed(slow, f"tc qdisc del dev {login.interface} root"),
        login.started("hvdctr", "images", "stage", bare_image, "--runtime=bwrap", "-H", "n1,n2"),
    ):
        harness.eventually(
            lambda: [each for each in site["n2"].path(STAGED).glob("*.part") if each.stat().st_size > 5e6]
        )
    harness.eventually(lambda: not site["n1"].running("hvdctr-agent") and not site["n2"].running("hvdctr-agent"))
    if is_damaged:
        with next(site["n1"].path(STAGED).glob("*.part")).open("r+b") as stream:
            stream.write(b"damage")
    before = login.bytes_sent(), site["n1"].bytes_sent()

    assert "sending the rest of" in stage("n1,n2").stderr

    assert all(is_unpacked(site[name]) for name in ("n1", "n2"))
    sent = login.bytes_sent() - before[0], site["n1"].bytes_sent() - before[1]
    assert is_damaged or max(sent) < size - 2e6


def image_of(site, tmp_path, name, *entries):
    source = TestImage([layer(*entries)]).to_folder(tmp_path / name)
    shutil.copy(api.import_image(source), site["login"].path(f"{name}.sqsh"))
    return f"{name}.sqsh"


def test_the_least_recently_used_image_goes_first_and_no_result(site, stage, tmp_path):
    first, second, third = (image_of(site, tmp_path, each, file("noise", os.urandom(4 << 20))) for each in "xyz")
    result = ".local/share/hvdctr/results/job.1/home/result"
    site["n2"].write(result, "precious")
    for image in (first, second, first):
        stage("n2", image=image)

    assert stage("n2", "--cache-limit=30MB", image=third).stderr.count("was used least recently") == 1

    assert stage("n2", image=first).sources == [None]
    assert stage("n2", "--cache-limit=1kB", image=second).sources == ["launcher"]
    assert len(list(site["n2"].path(".cache/hvdctr/trees").glob("*/noise"))) == 1
    assert site["n2"].path(result).read_text() == "precious"


def test_a_large_change_is_passed_along_and_any_launcher_can_send_one(site, stage, tmp_path):
    common = file("common", os.urandom(20 << 20))
    stage("n1,n2,n3", image=image_of(site, tmp_path, "old", common))
    new = image_of(site, tmp_path, "new", common, file("more", os.urandom(40 << 20)))
    site["login"].hvdctr("images prune")
    before = site["login"].bytes_sent()

    assert stage("n1,n2,n3", image=new).sources == ["changes"] * 3

    assert site["login"].bytes_sent() - before < 45 << 20
