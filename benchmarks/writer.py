"""The job of benchmarks/results.py. It writes for 3 s, and notes each finished file in a journal on a shared disk."""

import hashlib
import os
import random
import socket
import sys
import time

host = socket.gethostname()
chance = random.Random(sys.argv[2] + host)
journal = os.open(os.path.join(sys.argv[1], host), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)


def write(path, content):
    """In two halves, so that a fault may come between them."""
    with open(os.path.expanduser(path), "wb") as stream:
        stream.write(content[: len(content) // 2])
        stream.flush()
        time.sleep(0.1)
        stream.write(content[len(content) // 2 :])


os.makedirs("logs", exist_ok=True)
for step in range(30):
    # The first three are saved again and again, by renaming. The user edits `notes` too.
    again = ["out/resume", "out/latest.ckpt", "notes"]
    once = [f"out/{step}.ckpt", f"out/{step}-{host}.ckpt", f"logs/{step}", f"~/{step}"]
    name, content = chance.choice(again + once), chance.randbytes(chance.choice([10, 10_000, 1_000_000]))
    digest = hashlib.sha256(content).hexdigest()
    if name in again:
        write("next", content)
        os.write(journal, f"renaming {name} {digest}\n".encode())
        os.rename("next", name)
    else:
        write(name, content)
    os.write(journal, f"finished {name} {digest}\n".encode())
