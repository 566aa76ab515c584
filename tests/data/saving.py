"""A job that saves when it gets SIGTERM. The save takes as many seconds as its argument says."""

import os
import signal
import sys
import time

rank = os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["HOROVOD_RANK"]
heard = []
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: (heard.append(number), os.write(1, b"heard %d\n" % number)))
print("up", os.environ["HVDCTR_ATTEMPT"])
while signal.SIGTERM not in heard:
    time.sleep(0.02)
with open(f"saved-{rank}", "w", buffering=1) as stream:
    stream.write("begun\n")
    time.sleep(float(sys.argv[1]) if rank == "0" else 0)
    stream.write(f"after {heard.count(signal.SIGTERM)} SIGTERM\n")
print("saved")
sys.exit(3)  # for which a launcher would kill the others
