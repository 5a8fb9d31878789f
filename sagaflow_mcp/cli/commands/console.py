"""sagaflow-mcp console"""

import os
import sys
from contextlib import suppress
from typing import Annotated
lazy import subprocess
lazy import threading
lazy import webbrowser

import typer

from sagaflow_mcp.cli.common import JournalOption, fail, with_engine
lazy from sagaflow_mcp.cli.clients.files import configured_variables
lazy from sagaflow_mcp.console import hosting
lazy from sagaflow_mcp.console.local import LocalConsole
lazy from sagaflow_mcp.engine.core import Engine

_NOBODY_TO_TELL = (
    "The console gives its link only to a terminal or a browser, and there is neither here. Run it in a terminal."
)


def register(app: typer.Typer) -> None:
    app.command()(console)


def console(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. Default: any free one.")] = 0,
    browser: Annotated[bool, typer.Option("--open/--no-open", help="Open it in your browser.")] = True,
    journal: JournalOption = None,
) -> None:
    """Approve, undo and look around in a local web page."""
    with suppress(KeyboardInterrupt):
        with_engine(journal, lambda engine: _serve(engine, port, browser))


async def _serve(engine: Engine, port: int, browser: bool) -> None:
    browser = browser and _has_browser()
    if not browser and not sys.stdout.isatty():
        fail(_NOBODY_TO_TELL)
    with hosting.listen("127.0.0.1", port) as listener:
        local, port = LocalConsole(engine, configured_variables), listener.getsockname()[1]
        if sys.stdout.isatty():
            print(f"The console is at {local.link(port)}\nWhoever has this link can approve. Ctrl+C stops it.")
        else:
            print("The console is opening in your browser. Its link is shown only in a terminal.", flush=True)
        if browser:
            threading.Thread(target=_open, args=[local.link(port, once=True)], daemon=True).start()
        await hosting.web_server(local.app).serve([listener])


def _has_browser() -> bool:
    """A text browser does not count: it would take over the terminal, or print the page to whoever ran this."""
    if sys.platform not in ("darwin", "win32") and not any(map(os.getenv, ["DISPLAY", "WAYLAND_DISPLAY", "BROWSER"])):
        return False
    try:
        webbrowser.get()
    except webbrowser.Error:
        return False
    return True


def _open(link: str) -> None:
    # In a process of its own, so that a browser which echoes its link cannot print it here.
    script = "import sys, webbrowser; sys.exit(not webbrowser.open(sys.stdin.read()))"
    quiet = subprocess.DEVNULL
    if subprocess.run([sys.executable, "-Ic", script], input=link.encode(), stdout=quiet, stderr=quiet).returncode:
        print("No browser could be opened. Run this in a terminal, and open the link yourself.", file=sys.stderr)
