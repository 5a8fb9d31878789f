"""A desktop notification of a new proposal. It names the tool, never its arguments: lock screens show it too."""

import html
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.observing import Observer
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.values import clip

_TITLE = "An agent is waiting for your approval"
_QUIET_SECONDS = 10.0
# Each script is fixed. The text reaches it as an argument or a variable, so it is never read as code.
_APPLESCRIPT = "on run argv\ndisplay notification (item 2 of argv) with title (item 1 of argv)\nend run"
_POWERSHELL = (
    "Add-Type -AssemblyName System.Windows.Forms, System.Drawing; $n = New-Object System.Windows.Forms.NotifyIcon; "
    "$n.Icon = [System.Drawing.SystemIcons]::Information; $n.Visible = $true; "
    f"$n.ShowBalloonTip(8000, '{_TITLE}', $env:SAGAFLOW_NOTICE, 'Info'); Start-Sleep 8; $n.Dispose()"
)


def command_for(text: str, platform: str, environment: Mapping[str, str]) -> list[str] | None:
    """What shows `text` on this desktop, if there is one."""
    if platform == "darwin":
        return ["osascript", "-e", _APPLESCRIPT, _TITLE, text]
    if platform == "win32":
        return ["powershell", "-NoProfile", "-NonInteractive", "-Command", _POWERSHELL]
    if environment.get("DISPLAY") or environment.get("WAYLAND_DISPLAY"):
        # notify-send reads backslash escapes in the body, and the desktop reads markup.
        body = html.escape(text, quote=False).replace("\\", "\\\\")
        return ["notify-send", "--app-name=sagaflow-mcp", "--", _TITLE, body]
    return None


class DesktopNotifier(Observer):
    """A burst of proposals gives one notification."""

    def __init__(self, engine: Engine) -> None:
        self._clock, self._quiet_until = engine.clock, 0.0

    def on_step(self, step: Step) -> None:
        if step.status != "proposed" or self._clock.now() < self._quiet_until:
            return
        self._quiet_until = self._clock.now() + _QUIET_SECONDS
        what = "".join(filter(str.isprintable, f"{clip(step.tool, 60)} on {clip(step.server, 60)}"))
        text = f"{what}. Decide in sagaflow-mcp console, or with: sagaflow-mcp approve {step.id}"
        threading.Thread(target=_show, args=[text], name="sagaflow-notice", daemon=True).start()


def _show(text: str) -> None:
    command = command_for(text, sys.platform, os.environ)
    if command is None or (program := shutil.which(command[0])) is None:
        return
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run(
            [program, *command[1:]],
            env={**os.environ, "SAGAFLOW_NOTICE": text},
            stdin=subprocess.DEVNULL,  # this process's own are the client's connection
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=30,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )


def notify_of_proposals(engine: Engine) -> None:
    """For a server on a person's own machine. SAGAFLOW_NOTIFY=0 turns it off, and under pytest it is off."""
    default = "0" if "PYTEST_CURRENT_TEST" in os.environ else "1"
    if os.environ.get("SAGAFLOW_NOTIFY", default).lower() not in ("0", "false", "no", "off"):
        engine.config.observers = [*engine.config.observers, DesktopNotifier(engine)]
