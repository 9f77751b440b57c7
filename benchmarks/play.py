"""The speed and the memory of `fvtrain play` on one core, through its socket. It needs Linux.

Arguments go to `play`. With none, it plays nano's shipped world model.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from websockets.sync.client import connect

PARTS = (100, 900, 9000)  # chunks
KEYS: list[list[str]] = [["left"], ["up", "right"], [], ["down"]]


def resident_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024


def measure(url: str, pid: int) -> None:
    with connect(url.replace("http", "ws").replace("/?", "/chunks?"), proxy=None) as player:
        game, total, first_memory = json.loads(player.recv()), 0, 0.0
        print(game["model"])
        for chunks in PARTS:
            waits, frames = [], 0
            for number in range(chunks):
                started = time.perf_counter()
                player.send(json.dumps({"prompt": game["prompt"], "keys": KEYS[number // 3 % 4]}))
                frames += json.loads(player.recv())["frames"]
                player.recv()
                waits.append(time.perf_counter() - started)
            total, first_memory = total + frames, first_memory or resident_mib(pid)
            print(
                f"up to frame {total}: {frames / sum(waits):.0f} frames a second, a chunk in "
                f"{1000 * statistics.median(waits):.1f} ms, "
                f"{resident_mib(pid) / first_memory:.3f} of the first memory"
            )


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # for this client, and the server too
    command = [sys.executable, "-m", "fvtrain", "play"]
    command += sys.argv[1:] or ["world_model", "--schedule=FFFF"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            measure(server.stdout.readline().split()[-1], server.pid)
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
