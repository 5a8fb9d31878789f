"""Ordinary slips get an answer that names them."""

import pytest

from sagaflow_mcp.model import views
from tests.cli.support import at_terminal, script

LOW_LEVEL = """import anyio
from mcp.server.stdio import stdio_server
async def main():
    async with stdio_server():
        await anyio.sleep_forever()
anyio.run(main)"""


@pytest.mark.parametrize("source", ["from mcp.server import MCPServer\nMCPServer('plain').run()", LOW_LEVEL, "x = 1"])
async def test_installing_an_ordinary_server_points_to_wrap(tmp_path, source):
    (file := tmp_path / "plain.py").write_text(source)
    (config := tmp_path / "client.json").write_text('{"mcpServers": {}}')
    ran = await at_terminal("install", str(file), "--client", "cursor", "--config", str(config), answers="")
    ran.says(2, "sagaflow-mcp wrap -- python")


async def test_a_filter_that_names_nothing_lists_the_real_names(do):
    await do("charge", invoice=1, cents=5)
    undo = ("undo", "--since", "1h", "--preview")
    for command in (undo, ("log",), ("pending",), ("export",)):
        script(*command, "--server", "dsek").says(1, "no server 'dsek'. It has: desk.")
    script(*undo, "--tool", "chrage").says(1, "It has: charge.")
    script("pending", "--server", "desk").says(0, "Nothing needs a person")


@pytest.mark.parametrize(
    ("result", "plain"),
    [
        ({"_meta": {}, "content": [{"type": "text", "text": "ok"}], "structuredContent": {"result": "ok"}}, "ok"),
        ({"content": [{"type": "text", "text": '{"id": 1}'}]}, {"id": 1}),
        ({"content": [{"type": "image", "data": "AAAA"}]}, "[image]"),
        ({"content": ["a", "b"]}, {"content": ["a", "b"]}),
    ],
)
def test_a_wrapped_result_reads_as_its_text(result, plain):
    assert views.plain_result(result) == plain
