"""--sync-source: one commit of a git repository."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hvdctr.core import programs
from hvdctr.core.errors import HvdctrError, UsageError

_COMMIT = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_FIX = "see that `git clone` of it works here without asking anything"


@dataclass(frozen=True)
class Source:
    url: str
    ref: str = "HEAD"  # a branch, a tag or a commit

    def __post_init__(self) -> None:
        if re.match(r"https?://(?:[^/@]*:[^/@]*|[^/@]{20,})@", self.url, re.IGNORECASE):  # the long name is a token
            fix = "give it to a git credential helper; on Kubernetes, also as --env GIT_SYNC_PASSWORD"
            raise UsageError("the URL after --sync-source holds a password or a token", fix)
        if self.url.startswith("-") or not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise UsageError(f"{self.url!r} is not a repository", "write a URL such as https://host/team/models.git")
        if not re.fullmatch(r"[^-+\s:*][^\s:*]*", self.ref):
            raise UsageError(f"{self.ref!r} is no branch, tag or commit", "check its spelling")

    @property
    def name(self) -> str:
        return re.split("[/:]", self.url.rstrip("/").removesuffix("/.git"))[-1].removesuffix(".git")

    def pinned(self) -> "Source":
        """The same source, with its branch or tag replaced by the commit that it names now."""
        if _COMMIT.fullmatch(self.ref):
            return self
        names = [self.ref, f"refs/heads/{self.ref}", f"refs/tags/{self.ref}^{{}}", f"refs/tags/{self.ref}"]
        listing = self._git(None, "ls-remote", self.url, *names)
        commits = {name: commit for commit, name in map(str.split, listing.splitlines())}
        for name in names:
            if name in commits:
                return Source(self.url, commits[name])
        if re.fullmatch(r"[0-9a-f]{7,}", self.ref):
            return self
        raise HvdctrError(f"{self.url} has no branch or tag {self.ref}", "`git ls-remote` lists them")

    def check_out(self, folder: Path) -> str:
        """Check the source out into an empty folder, and return its commit."""
        ref = self.pinned().ref
        self._git(folder, "init", "--quiet")
        self._git(folder, "remote", "add", "origin", os.path.abspath(self.url) if os.path.isdir(self.url) else self.url)
        try:
            self._git(folder, "fetch", "--quiet", "--depth=1", "origin", ref)
        except HvdctrError:  # a short id, or a server that sends only whole branches
            self._git(folder, "fetch", "--quiet", "--tags", "origin")
        self._git(folder, "checkout", "--quiet", "--detach", ref, "--")
        self._git(folder, "submodule", "--quiet", "update", "--init", "--recursive")
        return self._git(folder, "rev-parse", "HEAD").strip()

    def _git(self, folder: Path | None, *words: str) -> str:
        env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
        try:
            done = programs.run(["git", *words], cwd=folder, env=env | {"GIT_TERMINAL_PROMPT": "0"}, terminal=False)
        except FileNotFoundError:
            raise HvdctrError("--sync-source needs git on this machine", "install it: apt install git") from None
        if done.status:
            raise HvdctrError(f"git cannot get {self.ref} of {self.url}", _FIX, detail=done.stderr.strip())
        return done.stdout
