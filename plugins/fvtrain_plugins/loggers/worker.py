"""The process in which a tracker's back end runs. It reads one JSON message per line."""

import json
import os
import signal
import sys
from pathlib import Path
from pkgutil import resolve_name


def main() -> None:
    # Slurm signals every process of a job, and the run has its last steps still to send.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # A library that asks for a login must not read our messages as the answer.
    messages = os.fdopen(os.dup(0), encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _, folder, *opening = json.loads(messages.readline())
    try:
        backend = resolve_name(sys.argv[1])(Path(folder), *opening)
    except Exception as error:
        sys.exit(f"could not start, and training goes on without it: {error!r}")
    failed_methods = set()
    reason = "the training process was killed"  # unless it says otherwise
    for line in messages:
        if not line.endswith("\n"):
            break
        method, *arguments = json.loads(line)
        if method == "finish":
            (reason,) = arguments
            break
        try:
            getattr(backend, method)(*arguments)
        except Exception as error:
            if method not in failed_methods:
                print(f"could not log {method}, and training goes on: {error!r}", flush=True)
            failed_methods.add(method)
    backend.finish(reason)


if __name__ == "__main__":
    main()
