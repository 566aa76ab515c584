"""What `hvdctr stacks` and `hvdctr top` show of a job, as JSON. The dashboard shows the same."""

import statistics
from collections.abc import Sequence
from typing import Any

from hvdctr.remote.inspection import places
from hvdctr.remote.inspection.messages import Frame, Process, RankView, Views
from hvdctr.remote.monitor import groups

_LONG_STILL_SECONDS, _TIMES_AS_STILL = 5, 3
_MOSTLY, _LESS_BY = 0.5, 0.4  # as shares of the time that a rank spends waiting for others


def stacks(views: Views) -> dict[str, Any]:
    found = groups.grouped(views)
    odd = groups.suspects(found)
    return {
        "groups": [
            {"ranks": each.ranks, "hosts": each.hosts, "odd": each in odd, "place": _frame(each.place)}
            | _process(each.main)
            | {"children": list(map(_process, each.children))}
            for each in found
        ],
        "ended": [{"rank": int(rank), "exit_status": status} for rank, status in views.ended.items()],
        "silent_hosts": views.silent,
        "nccl": groups.nccl_status(views) or None,
        "hang": views.hang or None,
    }


def _frame(frame: Frame | None) -> dict[str, Any] | None:
    return frame._asdict() if frame else None


def _process(process: Process) -> dict[str, Any]:
    main, *others = [list(map(_frame, places.own(each))) for each in process.threads] or [[]]
    facts = {"pid": process.pid, "program": process.name, "state": process.state, "problem": process.problem or None}
    return facts | {"frames": main, "other_threads": others}


def top(views: Views) -> dict[str, Any]:
    ranks = sorted(((rank, host) for host, view in views.by_host.items() for rank in view.ranks))
    rows = []
    for rank, host in ranks:
        assert rank.usage
        group, (received, sent) = groups.of_rank(host, rank), views.by_host[host].network
        rows.append(
            {"rank": rank.rank, "host": host, **rank.usage._asdict()}
            | {"host_received_bytes_per_second": round(received), "host_sent_bytes_per_second": round(sent)}
            | {"seconds_since_progress": round(rank.still_seconds, 1), "place": _frame(group.place)}
            | {"state": "stopped" if group.is_stopped else group.main.state}
            | {"straggler": group.is_stopped or _lags(rank, [each for each, _ in ranks if each is not rank])}
        )
    return {"ranks": rows, "silent_hosts": views.silent, "hang": views.hang or None}


def _lags(rank: RankView, others: Sequence[RankView]) -> bool:
    """Whether the others mostly wait in collectives and it does not, or it has long been still while they go on."""
    shares = [each.usage.waiting_share for each in others if each.usage and each.usage.waiting_share is not None]
    own = rank.usage and rank.usage.waiting_share
    if shares and own is not None and (theirs := statistics.median(shares)) >= _MOSTLY:
        return own <= theirs - _LESS_BY
    if not others or (own or 0) >= _MOSTLY:
        return False
    usual = statistics.median(each.still_seconds for each in others)
    return rank.still_seconds > max(_LONG_STILL_SECONDS, _TIMES_AS_STILL * usual)
