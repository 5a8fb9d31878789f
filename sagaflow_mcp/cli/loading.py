"""Loading the flow that a person names as FILE.py or FILE.py:NAME."""

import sys
import traceback
from contextlib import redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

from sagaflow_mcp.cli.common import BAD_USAGE, fail, user_path
from sagaflow_mcp.flow import SagaFlow
from sagaflow_mcp.journal.location import driver_for, location_of
from sagaflow_mcp.server.plain import PlainServerStarted, refusing_to_serve


def split(given: str) -> tuple[Path, str | None]:
    file, colon, name = given.rpartition(":")
    named = bool(colon) and name.isidentifier()
    return user_path(file if named else given).resolve(), name if named else None


def load_flow(given: str) -> SagaFlow:
    path, name = split(given)
    if not path.is_file():
        fail(f"There is no file {path}.", BAD_USAGE)
    wrap_it = f"Guard it as it is with sagaflow-mcp wrap -- python {path}"
    module_name = path.stem if path.stem not in sys.modules else f"_served_{path.stem}"
    loader = SourceFileLoader(module_name, str(path))
    spec = spec_from_loader(module_name, cast(Any, loader))  # typeshed's protocol does not admit this loader
    assert spec is not None
    module = sys.modules[module_name] = module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        # The file may print, which would corrupt the protocol, and may end in a bare flow.run().
        with (
            redirect_stdout(sys.stderr),
            patch.object(SagaFlow, "run"),
            patch.object(sys, "argv", [str(path)]),
            refusing_to_serve(),
        ):
            loader.exec_module(module)
            getattr(module, name or "flow", None)  # if it is a `lazy import`, this carries it out
    except PlainServerStarted:
        fail(f"{path} starts an MCP server of its own. {wrap_it}, or end it with a SagaFlow's run().", BAD_USAGE)
    except Exception as error:
        traceback.print_exc()
        fail(f"{path} could not be loaded: {type(error).__name__}: {error}")
    flows = {found: value for found, value in vars(module).items() if isinstance(value, SagaFlow)}
    if name is None and len(set(flows.values())) == 1:
        return next(iter(flows.values()))
    if (name or "flow") not in flows:
        choices = (
            f"Name one as {path.name}:NAME: {', '.join(flows)}"
            if flows
            else f'{wrap_it}, or add flow = SagaFlow("name")'
        )
        fail(f"{path} has no SagaFlow called {name or 'flow'}. {choices}.", BAD_USAGE)
    return flows[name or "flow"]


def check_journal(flow: SagaFlow, given: str, journal: str) -> None:
    """A journal that the file names would win, and the person would look for its steps in the wrong one."""
    driver = flow.engine.journal.driver
    if location_of(driver) != location_of(driver_for(journal)):
        fail(f"{given} names its own journal, {driver.place}. Remove journal= there, or --journal here.", BAD_USAGE)
