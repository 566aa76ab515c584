"""The report of `bench allreduce`."""

import statistics
from typing import Any, Dict, Iterator, List, Sequence

from ..notes import Note
from .wording import Finding, Summary, finding, ranks_of, setting, table

WRONG_SUMS_FIX = (
    "trust no training on this cluster. Narrow it down with fewer hosts, and with another transport "
    "(--tcp, -mca pml ob1, -x NCCL_P2P_DISABLE=1); see dmesg and `nvidia-smi -q -d ECC`"
)
_SLOW = 0.5  # of a good link's speed


def _size_text(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.4g} {unit}"
    return f"{size} B"


def _rate_text(rate: float) -> str:
    return f"{rate / 1e9:.2f} GB/s" if rate >= 1e9 else f"{rate / 1e6:.{1 if rate >= 1e6 else 3}f} MB/s"


def _link_text(link: Dict[str, Any]) -> str:
    source, target = link["source"], link["target"]
    if source == target:
        source, target = f"rank {link['source_rank']}", f"rank {link['target_rank']}"
    return f"{source} to {target}, at {_rate_text(link['bytes_per_second'])}"


def _row(measured: Sequence[Dict[str, Any]]) -> Dict[str, Any]:
    """Bus bandwidth is as in nccl-tests: what each link carries in a ring, so it compares with the hardware's."""
    size, ranks = measured[0]["bytes"], len(measured)
    seconds = statistics.mean(each["seconds"] for each in measured)
    row = {"bytes": size, "seconds": seconds, "bytes_per_second": size / seconds}
    row["bus_bytes_per_second"] = size / seconds * 2 * (ranks - 1) / ranks
    return dict(row, checked=sum(each["checked"] for each in measured), wrong=sum(each["wrong"] for each in measured))


def _wrong_sums(job: Sequence[Note]) -> Iterator[Finding]:
    wrong = [note for note in job if any(each["wrong"] for each in note["sizes"])]
    if wrong:
        least = min(each["bytes"] for note in wrong for each in note["sizes"] if each["wrong"])
        fact = f"the allreduce gave {ranks_of(wrong)} wrong sums, first at {_size_text(least)}"
        yield finding("error", "wrong-allreduce", fact, WRONG_SUMS_FIX, wrong)


def _slow_links(job: Sequence[Note], links: Sequence[Dict[str, Any]]) -> Iterator[Finding]:
    """`links` is sorted by speed. The upper quartile is the measure, since one bad host of three spoils the median."""
    good = links[3 * len(links) // 4]["bytes_per_second"]
    slow = [each for each in links if each["bytes_per_second"] < _SLOW * good]
    if slow:
        ends = [{each["source_rank"], each["target_rank"]} for each in slow]
        more = f", as are {len(slow) - 1} more" if len(slow) > 1 else ""
        fact = f"the link from {_link_text(slow[0])}, is slow{more}; a good one has {_rate_text(good)}"
        fix = "the slowest link sets the pace: compare its cards' speeds (ethtool, ibstat), and its cable and port"
        yield finding("warning", "slow-link", fact, fix, [job[rank] for rank in set.intersection(*ends) or ends[0]])


def summarize(job: Sequence[Note]) -> Summary:
    links = [
        {
            "source": job[each["source"]]["host"],
            "source_rank": each["source"],
            "target": note["host"],
            "target_rank": note["rank"],
            "bytes_per_second": each["bytes"] / each["seconds"],
        }
        for note in job
        for each in note["links"]
    ]
    links.sort(key=lambda each: each["bytes_per_second"])
    findings = [*(_slow_links(job, links) if links else ()), *_wrong_sums(job)]
    if job[0]["links_lacking"]:
        fact = "the links were not timed, since that takes Horovod 0.20 or later"
        findings.append(finding("warning", "no-links", fact, "`hvdctr doctor --deep` times them over TCP"))
    sizes = [_row(each) for each in zip(*(note["sizes"] for note in job))]
    return dict(job[0]["about"], sizes=sizes, links=links, slowest_link=links[0] if links else None, findings=findings)


def lines(summary: Summary) -> List[str]:
    rows = (
        (
            _size_text(each["bytes"]),
            f"{each['seconds'] * 1000:.2f} ms",
            _rate_text(each["bytes_per_second"]),
            _rate_text(each["bus_bytes_per_second"]),
            f"{each['wrong']} of {each['checked']}",
        )
        for each in summary["sizes"]
    )
    found = [setting(summary), "", *table(("SIZE", "LATENCY", "BANDWIDTH", "BUS BANDWIDTH", "WRONG"), rows)]
    if summary["links"]:
        links = summary["links"]
        found += ["", f"slowest of {len(links)} links: {_link_text(links[0])}", f"fastest: {_link_text(links[-1])}"]
    return found
