"""`--nproc`: ranks on this machine, with the environment that torchrun would give them.

torchrun itself kills its ranks 30 seconds after a signal, which cuts a large save short, and it
turns every exit status into a traceback.
"""

import os
import socket
import subprocess
import sys
import time

from fvtrain.system.signals import block_stop_signals, handling_stop_signals

GRACE = 3.0  # seconds for the other ranks to report, once one has failed
# A rank waits on its standard input, a pipe that closes when the launcher dies.
RANK_PROGRAM = """
import os, runpy, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
runpy.run_module("fvtrain", run_name="__main__")
"""


def launch(arguments: list[str], count: int) -> int:
    """Run `fvtrain ARGUMENTS` on `count` ranks. The first rank to fail gives the exit status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)),
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(count),
    }
    block_stop_signals()  # the ranks inherit this, and defer a signal until they can save
    # In separate sessions, the ranks get a Ctrl-C only from here, and not from the terminal too.
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", "-c", RANK_PROGRAM, *arguments],
            env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        for rank in range(count)
    ]

    def forward(number: int, frame: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    with handling_stop_signals(forward):
        try:
            return _wait(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.communicate()


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        codes = [rank.poll() for rank in ranks]
        for number, code in enumerate(codes):
            if code and not status:
                status = code if code > 0 else 128 - code  # as a shell reports a signal
                deadline = time.monotonic() + GRACE
                print(f"fvtrain: rank {number} ended with status {status}", file=sys.stderr)
        if None not in codes:
            break
        time.sleep(0.05)
    return status
