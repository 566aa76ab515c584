"""Reading what `launch --audit` has printed."""

import re

FAULTS = {
    "no-broadcast": "the ranks start from different weights",
    "drift": "the weights drift apart",
    "unsharded": "the data is not sharded",
    "summed": "the gradients are summed, not averaged",
    "no-init": "the script never calls ",
    "one-checkpoint": "several ranks write one checkpoint",
    "same-order": "the DistributedSampler's epoch is never set",
    "outside-ddp": "a parameter is outside DistributedDataParallel",
}
ALL_CHECKED = (
    "audit: checked: the ranks start from the same weights; the weights stay together; the gradients are averaged; "
)


def said(done):
    return "\n".join(line for line in done.stderr.splitlines() if re.match("(warning: )?audit: ", line))


def named(done):
    """The faults that were named, and the words of any other warning."""
    warnings = re.findall(r"(?m)^warning: audit: (.*)", done.stderr)
    return [next((fault for fault, words in FAULTS.items() if each.startswith(words)), each) for each in warnings]


def weights(done):
    found = sorted(line for line in done.stdout.splitlines() if re.match(r"\[\d\] weights ", line))
    assert len(found) == 2
    return found
