"""A server process that is started only to do queued work. It serves until its input is closed."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from sagaflow_mcp.model.masking import find_secrets, mask_text

_LAST_LINES = 3
_EXIT_SECONDS = 5.0
# A stdio server becomes an owner five seconds after it has loaded.
_STARTING_SECONDS = 12.0
if sys.platform == "win32":
    _OWN_PROCESS_GROUP = subprocess.CREATE_NEW_PROCESS_GROUP
else:
    _OWN_PROCESS_GROUP = 0


class StartedServer:
    def __init__(self, command: Sequence[str], cwd: str, environment: Mapping[str, str]) -> None:
        self._secrets = set(find_secrets([{**environment, "PWD": ""}, command]))  # PWD only looks like a password
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives until `stop`)
        try:
            self._process = subprocess.Popen(
                command,
                cwd=cwd,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                # Ctrl-C at the terminal must not cut a write in half. Each system has its own way.
                start_new_session=True,
                creationflags=_OWN_PROCESS_GROUP,
            )
        except OSError:
            self._errors.close()
            raise

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def includes(self, pid: int) -> bool:
        """Whether a process is this one or its descendant: on Windows, a virtual environment's Python is a parent."""
        with suppress(psutil.Error):
            return self._process.pid in (pid, *(parent.pid for parent in psutil.Process(pid).parents()))
        return False

    def last_words(self) -> str:
        """The end of its error output, as an aside for a message."""
        self._errors.seek(0)
        said = mask_text(self._errors.read().decode(errors="replace"), self._secrets)
        lines = said.strip().splitlines()[-_LAST_LINES:]
        return f" ({' '.join(line.strip() for line in lines)[-500:]})" if lines else ""

    async def stop(self, wait: float) -> None:
        """Close its input, and give work in flight `wait` seconds to finish."""
        process = self._process
        assert process.stdin is not None
        process.stdin.close()
        for seconds, insist in ((wait + _EXIT_SECONDS, process.terminate), (_EXIT_SECONDS, process.kill)):
            try:
                await asyncio.to_thread(process.wait, seconds)
            except subprocess.TimeoutExpired:
                insist()
        self._errors.close()


def is_starting(command: Sequence[str]) -> bool:
    """Whether a process with these arguments began moments ago."""
    for process in psutil.process_iter(["cmdline", "create_time"]):
        arguments, began = process.info["cmdline"], process.info["create_time"]
        if arguments and began and arguments[1:] == list(command[1:]) and time.time() - began < _STARTING_SECONDS:
            return True
    return False
