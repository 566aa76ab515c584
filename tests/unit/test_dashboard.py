"""The dashboard, in a real Chromium."""

import contextlib
import subprocess
import urllib.error
import urllib.request

import pytest

from hvdctr.jobs import records
from hvdctr.jobs.records import Record
from tests.harness import needs
from tests.harness.command import HVDCTR
from tests.harness.images import DATA

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
HOSTS = [{"host": "a", "slots": 1, "ranks": [0]}, {"host": "b", "slots": 1, "ranks": [1]}]


@contextlib.contextmanager
def served(*words):
    with subprocess.Popen([*HVDCTR, *words], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def status_of(url, method="GET"):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            urllib.request.Request(url, method=method)
        ):
            return 200
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def test_it_needs_the_token_and_changes_nothing():
    with served("dashboard") as url:
        root = url.rsplit("/", 2)[0]

        assert root.startswith("http://127.0.0.1:")
        assert [status_of(each) for each in (url, f"{root}/", f"{root}/wrong/api/jobs")] == [200, 403, 403]
        assert [status_of(f"{url}{each}") for each in ("../dashboard.py", "api/jobs/../log")] == [404, 404]
        assert status_of(f"{url}api/jobs", "DELETE") == 501


@pytest.mark.slow
def test_the_page_shows_a_job_and_follows_its_log_as_text():
    from playwright.sync_api import expect, sync_playwright

    chromium = needs.program("chromium")  # first, since Playwright's driver needs libraries that come with it
    job = records.create(Record("first", "ssh", ["echo", MARKUP], state="failed", error=MARKUP, hosts=HOSTS))
    records.create(Record("second", "ssh", ["true"], state="succeeded"))
    job.log.write_text(f"[0] zero\n[1] {MARKUP}\n")
    job.attempts_file.write_bytes((DATA / "stored/attempts-1.json").read_bytes())
    with served("logviewer", "first") as url, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=["--no-proxy-server"]).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))

        page.goto(url)

        log = page.locator("#log")
        expect(log).to_have_text(f"[0] zero [1] {MARKUP}", timeout=30_000)
        expect(page.locator("#instances tr")).to_have_count(3)
        expect(page.locator("#attempts tr").first).to_contain_text("22 sb: the host was lost", timeout=30_000)
        expect(page.locator("main img, main b")).to_have_count(0)
        page.select_option("#rank", "0")
        with job.log.open("a") as stream:
            stream.write("[1] one\n[0] later\n")
        expect(log).to_have_text("[0] zero [0] later", timeout=30_000)
        page.click("text=second")
        expect(page.locator("#status")).to_have_text("succeeded", timeout=30_000)
        assert errors == []
