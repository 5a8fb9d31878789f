"""Starting a configured server just long enough to list its tools. None is called."""

import asyncio
import os

from sagaflow_mcp.cli.clients.files import Entry
from sagaflow_mcp.cli.clients.guarding import plain_url
from sagaflow_mcp.proxy.policy import SetupError
from sagaflow_mcp.proxy.server import inspect
from sagaflow_mcp.proxy.setup import prepare_one
from sagaflow_mcp.proxy.treatment import Treatment


def probe(entry: Entry) -> list[Treatment] | str:
    """How each tool would be treated, or why the server did not start."""
    url = plain_url(entry)
    ours = {name: value for name, value in os.environ.items() if name == "SAGAFLOW_JOURNAL"}
    command = [entry.expand(word) for word in entry.command]
    try:
        setup = prepare_one(
            command=command, url=url and entry.expand(url), env=ours | entry.environment, cwd=str(entry.cwd)
        )
        return asyncio.run(inspect(setup))
    except SetupError as error:
        return str(error)
