"""Runs an upstream, and ends it and all its descendants when it or the proxy ends, even by SIGKILL.

A script for POSIX: `python -I -S keeper.py PSUTIL_FOLDER PROXY_PID COMMAND...`, started as a session's
leader. On Windows the SDK's job object does the same.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
lazy import ctypes

lazy import psutil

POLL_SECONDS = 0.1
GRACE_SECONDS = 0.3
_PR_SET_CHILD_SUBREAPER = 36


def _end_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.terminate()
    psutil.wait_procs(descendants, GRACE_SECONDS)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def main() -> None:
    psutil_folder, proxy, *command = sys.argv[1:]
    sys.path.append(psutil_folder)
    if sys.platform == "linux":  # so that a daemon which left the session is still a descendant
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopped.append(number))
    try:
        child = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    # Standard output stays open here, so the proxy sees it close only when nothing is left running.
    os.close(0)
    try:
        while not stopped and os.getppid() == int(proxy):
            ended, _ = os.waitpid(-1, os.WNOHANG)
            if ended == child.pid:
                break
            if not ended:
                time.sleep(POLL_SECONDS)
        _end_descendants()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
