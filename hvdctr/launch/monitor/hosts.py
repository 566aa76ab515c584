"""Following a running job to its end, and noticing the hosts that it loses."""

import contextlib
import math
import selectors
import signal
import threading
import time
from collections.abc import Collection, Sequence

from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.transport.relayed import WorkerEnded
from hvdctr.core import report, signals
from hvdctr.core.errors import HvdctrError
from hvdctr.launch.elastic.membership import Membership, Participant
from hvdctr.remote.common import wire
from hvdctr.remote.common.reaper import SWEEP_SECONDS
from hvdctr.remote.job.liveness import Lost
from hvdctr.remote.job.runner import Signal, Stop, Swept
from hvdctr.remote.monitor.job import Monitor
from hvdctr.remote.monitor.printer import HOLD_SECONDS
from hvdctr.remote.monitor.switchboard import Outlet

_WIND_DOWN_SECONDS = 15.0  # for a worker to confirm the end
_MISSED_BEATS_SECONDS = 3.0
_GATHER_SECONDS = 2.0  # for the other hosts to report the same cut
_MENTION_SECONDS = 1.0  # ranks that take longer than this to end are waited for aloud
_REVIEWS_TO_BE_SURE = 20
_HOST_FIX = "see that it is up and that its link is; then start again, from a checkpoint"


def _silence(member: Participant) -> float:
    return time.monotonic() - member.worker.connection.heard


class Watch:
    """Follows the hosts, of which the primary is first. `launching` has the indexes of those that run a launcher."""

    def __init__(
        self,
        members: Sequence[Participant],
        launching: Collection[int],
        monitor: Monitor,
        membership: Membership | None,
        options: ConnectOptions,
        stop_asked: threading.Event,
    ) -> None:
        self._stop_asked, self._grace, self._grace_ends = stop_asked, options.grace, math.inf
        self._primary, self._launching, self._monitor = members[0], launching, monitor
        self._membership, self._options, self._selector = membership, options, selectors.PollSelector()
        self._members: dict[int, Participant] = {}
        self._live: dict[int, Participant] = {}
        self._unheard: set[int] = set()
        self._broken: set[int] = set()  # hosts whose connection has failed
        self._cuts: set[frozenset[int]] = set()  # pairs of hosts that have lost each other
        self._blame_at: float | None = None
        self._statuses: dict[int, int] = {}  # of the launchers that have exited
        self._lost: HvdctrError | None = None
        self.lost_hosts: set[str] = set()
        self.troubled_at = math.inf  # when a host that was lost was last known to be well
        self._signals: list[int] = []  # that have come, and have not been heeded yet
        self._signal: int | None = None  # the one that ends the job
        self._is_swept = self.outlived_lease = False
        self._ctrl_cs, self._mention_at = 0, math.inf
        self._sweep_ends = math.inf
        self._rankless_reviews = 0
        self._deadline: float | None = None  # set once the hosts have been told to end the job
        self._add(members)
        self._selector.register(monitor.switchboard.fd, selectors.EVENT_READ)

    @property
    def _succeeded(self) -> bool:
        return all(self._statuses.get(index) == 0 for index in self._launching)

    @property
    def _interrupted(self) -> bool:
        return bool(self._signal) or self._is_swept or self._stop_asked.is_set()

    @property
    def _over(self) -> bool:
        """Whether all launchers have succeeded, or one has failed or been lost."""
        return self._succeeded or any(at not in self._live and self._statuses.get(at) != 0 for at in self._launching)

    def run(self, start_seconds: float) -> HvdctrError | None:
        """Wait until the job has ended everywhere. Returns the first cause of its failure, if it has failed."""
        started = time.monotonic()
        with signals.diverted(self._note_signal):
            next_review = 0.0
            while self._live:
                for key, _ in self._selector.select(HOLD_SECONDS / 2):
                    if key.data:
                        self._read(key.data)
                    else:
                        self._monitor.switchboard.serve()
                if time.monotonic() > next_review or not self._live or (self._monitor.must_end and not self._deadline):
                    self._review()
                    if time.monotonic() > started + start_seconds:
                        self._require_a_rank(start_seconds)
                    next_review = time.monotonic() + HOLD_SECONDS / 4
        if self._blame_at:
            self._blame()
        self._heed_signals()
        if self._interrupted and not (self._succeeded and self._signal == signals.TIME_IS_UP):
            self._monitor.finish()
            if self._signal:
                signals.act_on(self._signal)
            raise signals.Stopped(by_slurm=self._is_swept)
        status = 0 if self._succeeded else next(filter(None, self._statuses.values()), 1)
        return self._monitor.conclude(status, self._lost, self._primary.worker.label)

    def _add(self, members: Sequence[Participant]) -> None:
        for member in members:
            self._members[member.peer.index] = self._live[member.peer.index] = member
            self._selector.register(member.worker.connection.fileno(), selectors.EVENT_READ, member)
            link = member.worker.connection
            self._monitor.switchboard.workers[member.worker.label] = Outlet(link.send, link.fileno())

    def _remove(self, member: Participant) -> None:
        if self._live.pop(member.peer.index, None):
            self._selector.unregister(member.worker.connection.fileno())
            self._monitor.switchboard.workers.pop(member.worker.label, None)

    def _read(self, member: Participant) -> None:
        connection = member.worker.connection
        connection.fill()
        while member.peer.index in self._live:
            try:
                frame = connection.take()
            except HvdctrError as error:
                self._remove(member)
                self._broken.add(member.peer.index)
                if isinstance(error, WorkerEnded):  # which may well happen again there, so a spare is better
                    self.lost_hosts.add(member.worker.label)
                self._lose(member, error)
                return
            if not frame:
                break
            message, data = frame
            if isinstance(message, wire.Reply):
                self._remove(member)
                if member.peer.index in self._launching and message.value is not None:
                    self._statuses[member.peer.index] = message.value
                if not self._blame_at and (self._over or message.value is None):
                    self._wind_down()
            elif isinstance(message, Swept):
                self._is_swept = True
            elif isinstance(message, Lost):
                self._note_cut(member.peer.index, message.position)
            else:
                self._monitor.take(member.worker.label, message, data)
                self._deadline = self._deadline and max(self._deadline, time.monotonic() + _WIND_DOWN_SECONDS)

    def _note_cut(self, witness: int, other: int) -> None:
        if other in self._members and not (self._membership and max(witness, other) not in self._live):
            self._cuts.add(frozenset((witness, other)))
            self._blame_at = self._blame_at or time.monotonic() + _GATHER_SECONDS
            if not self._membership:
                self.troubled_at = min(self.troubled_at, time.monotonic() - self._options.host_timeout)

    def _blame(self) -> None:
        """Name the lost host: one that we do not hear either, or else the one that all cuts have in common."""
        cuts, self._cuts, self._blame_at, seconds = self._cuts, set(), None, self._options.host_timeout
        involved = sorted(frozenset.union(*cuts))
        quiet = {at for at, member in self._live.items() if _silence(member) > _MISSED_BEATS_SECONDS}
        gone = [at for at in involved if at in quiet | self._broken]
        fact = f"the host was lost: it has not answered the others for {seconds} s, nor this machine"
        for index in gone:
            if not (self._membership and index in self._broken):  # which the job has lost already
                hosts = self._labels([index] if self._membership else gone)
                self._abandon(self._members[index], HvdctrError(fact, _HOST_FIX, hosts))
        if gone and not self._membership:
            return
        cuts = {cut for cut in cuts if cut.isdisjoint(gone)}
        for index in map(max, cuts) if self._membership else [max(frozenset.intersection(*cuts) or involved)]:
            others = sorted({other for cut in cuts if index in cut for other in cut} - {index})
            fact = f"its link to {self._labels(others)} has been down for {seconds} s, though the hosts are up"
            fix = "look at the cable, the switch and the firewalls between them; --host-timeout allows longer cuts"
            self._abandon(self._members[index], HvdctrError(fact, fix, self._labels([index])))

    def _abandon(self, member: Participant, error: HvdctrError) -> None:
        silent = member.peer.index in self._live and _silence(member) > _MISSED_BEATS_SECONDS
        self.lost_hosts.add(member.worker.label)
        if silent and not self._membership:
            self._broken.add(member.peer.index)
            self.troubled_at = min(self.troubled_at, member.worker.connection.heard)
        if silent or self._membership:
            self._remove(member)
            member.worker.connection.close(0)
        self._lose(member, error)

    def _lose(self, member: Participant, error: HvdctrError) -> None:
        if self._membership and member is not self._primary:
            if not self._deadline:
                report.warn(f"{error}; the job goes on without it")
                self._membership.lose(member.worker.connection)
        elif not self._succeeded and (self._membership or not self._blame_at):
            self._lost = self._lost or error
            self._wind_down()

    def _review(self) -> None:
        self._heed_signals()
        if self._blame_at and (time.monotonic() > self._blame_at or not self._live):
            self._blame()
        over = self._over and not self._blame_at  # it ended while cuts were gathered
        if not self._deadline and (over or self._interrupted or self._monitor.must_end) and not self._awaits_sweep():
            self._wind_down()
        if self._membership and not self._deadline:
            self._add(self._membership.changes())
        self._monitor.tick(ending=bool(self._deadline))
        late = self._deadline is not None and time.monotonic() > self._deadline
        for member in list(self._live.values()):
            if late or _silence(member) > self._options.host_timeout:
                self._read(member)  # it may be we who were held up
        if self._deadline:
            self._give_up_on_stragglers(time.monotonic() > self._deadline)
        else:
            self._mind_silence()

    def _awaits_sweep(self) -> bool:
        """Whether Slurm may be about to signal the ranks itself, so that our order would give them two SIGTERMs."""
        if not self._primary.worker.patience or not (self._signal == signal.SIGTERM or self._is_swept):
            return False
        self._sweep_ends = min(self._sweep_ends, time.monotonic() + SWEEP_SECONDS)
        return time.monotonic() < self._sweep_ends

    def _require_a_rank(self, seconds: float) -> None:
        """End a job in which no rank has started. mpirun would wait for ever for a missing daemon."""
        if self._monitor.has_begun or self._deadline or self._blame_at:
            return
        heard = all(_silence(member) < _MISSED_BEATS_SECONDS for member in self._live.values())
        # A rank's report may be among what a cut held up.
        self._rankless_reviews = self._rankless_reviews + 1 if heard else 0
        if self._rankless_reviews > _REVIEWS_TO_BE_SURE:
            fix = "run `hvdctr doctor --deep`, and see that no -mca names a wrong network; or raise --start-timeout"
            fact = f"no rank has started within {seconds:.0f} s: the other hosts' daemons may be unable to call back"
            self._lose(self._primary, HvdctrError(fact, fix, self._primary.worker.label))

    def _mind_silence(self) -> None:
        """Warn of silent hosts, but wait out the lease: if the others hear them, the cut is at our end."""
        timeout, lease = self._options.host_timeout, self._options.lease or float("inf")
        unheard = {index for index, member in self._live.items() if _silence(member) > timeout + 3}
        if new := sorted(unheard - self._unheard):
            fact = f"{self._labels(new)}: not heard for {timeout} s: down, or cut off from this machine"
            report.warn(fact, f"see to the host and the network; the job is given up after {lease:g} s (--lease)")
        if back := sorted((self._unheard - unheard) & self._live.keys()):
            report.note(f"{self._labels(back)}: heard again")
        self._unheard = unheard
        if gone := [index for index in sorted(unheard) if _silence(self._live[index]) > lease]:
            error = HvdctrError(f"not heard for {lease:g} s, so the job was given up", _HOST_FIX, self._labels(gone))
            self.outlived_lease = True
            for index in gone:
                self._abandon(self._members[index], error)

    def _give_up_on_stragglers(self, late: bool) -> None:
        for member in list(self._live.values()):
            label, seconds = member.worker.label, _silence(member)
            if not late and seconds < self._options.host_timeout:
                continue
            if seconds > _MISSED_BEATS_SECONDS and not self._succeeded and not self._interrupted:
                fact = f"the host was lost: it has not answered for {seconds:.0f} s"
                self._abandon(member, HvdctrError(fact, _HOST_FIX, label))
            else:
                report.warn(f"{label} has not confirmed that the job has ended there")
                self.lost_hosts.add(label)
                self._remove(member)
                member.worker.connection.close(0)

    def _labels(self, indexes: Sequence[int]) -> str:
        return ", ".join(self._members[index].worker.label for index in indexes)

    def _wind_down(self) -> None:
        if not self._deadline:
            self._stop(self._grace)
            self._monitor.switchboard.workers.clear()

    def _stop(self, seconds: float) -> None:
        self._grace_ends = min(self._grace_ends, time.monotonic() + seconds)
        self._deadline = self._grace_ends + _WIND_DOWN_SECONDS
        self._tell_all(Stop(seconds))

    def _tell_all(self, message: Stop | Signal) -> None:
        for member in self._live.values():
            with contextlib.suppress(HvdctrError):  # receiving will tell
                member.worker.connection.send(message)

    def _note_signal(self, number: int) -> None:
        """An exception here, in the middle of a frame, would lose the ranks' output. Only a third Ctrl-C is one."""
        self._signals.append(number)
        self._ctrl_cs += number == signal.SIGINT
        if self._ctrl_cs > 2:
            raise KeyboardInterrupt

    def _heed_signals(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number in signals.FOR_RANKS:
                self._tell_all(Signal(number))
            elif self._signal in (None, signals.TIME_IS_UP):
                self._signal = number
                self._mention_at = time.monotonic() + _MENTION_SECONDS if number == signal.SIGINT else math.inf
            elif number == signal.SIGINT:
                self._stop(0)
                self._mention_at = math.inf
        if time.monotonic() > self._mention_at and self._live:
            self._mention_at = math.inf
            report.note(f"the ranks have {self._grace:g} s to save and end (--grace); Ctrl-C again ends them now")
