"""`sagaflow-mcp console` as a process."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from mcp import Client, StdioServerParameters

from sagaflow_mcp.journal.location import default_path
from tests.console import shop as shop_module
from tests.console.support import field, http_client

pty = pytest.importorskip("pty", reason="there is no pseudo-terminal on this system")


@contextmanager
def console(journal, *options, stdout=subprocess.PIPE, **variables):
    environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "BROWSER"}
    command = [sys.executable, "-m", "sagaflow_mcp", "console", "--journal", journal, *options]
    with subprocess.Popen(
        command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment | variables
    ) as run:
        try:
            yield run
        finally:
            run.kill()


@contextmanager
def link_on_a_terminal(journal):
    ours, theirs = pty.openpty()
    with console(journal, "--no-open", stdout=theirs), open(ours) as terminal:
        os.close(theirs)
        yield re.search(r"http\S+", terminal.readline())[0]


async def test_with_no_terminal_and_no_browser_it_gives_no_link(shop, journal):
    with console(journal) as run:
        out, error = run.communicate(timeout=60)
    assert (run.returncode, out) == (1, "") and "only to a terminal or a browser" in error


async def test_without_a_terminal_only_the_browser_gets_a_link_and_it_works_once(shop, journal, tmp_path):
    browser, opened = tmp_path / "browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1"\necho "$1" > "{opened}.new" && mv "{opened}.new" "{opened}"\n')
    browser.chmod(0o700)
    with console(journal, BROWSER=str(browser)) as run:
        async with asyncio.timeout(60):
            while not opened.exists():
                await asyncio.sleep(0.05)
        async with http_client() as web:
            assert [(await web.get(opened.read_text().strip())).status_code for _ in range(2)] == [303, 401]
        run.send_signal(signal.SIGINT)
        said = "".join(run.communicate(timeout=60))
    assert run.returncode == 0 and "http" not in said and "Traceback" not in said


async def test_after_the_client_has_quit_it_starts_the_server_and_asks_about_a_missing_variable(tmp_path):
    journal = str(tmp_path / "journal.db")
    arguments = [shop_module.__file__, str(tmp_path), journal]
    server = StdioServerParameters(command=sys.executable, args=arguments, env={"SHOP_URL": "staging"})
    async with Client(server) as agent:
        await agent.call_tool("send_email", {"to": "a@example.com", "body": "Hi"})
    with link_on_a_terminal(journal) as link:
        async with http_client(follow_redirects=True) as web:

            async def submit(page, verb, *names):
                action = re.search(rf'action="([^"]+/{verb})"', page.text)[1]
                return await web.post(page.url.join(action), data={name: field(page, name) for name in names})

            asked = await submit(await web.get(link), "approve", "csrf", "digest")
            assert "SHOP_URL is missing here" in asked.text and not (tmp_path / "ledger").exists()
            assert "send_email has run" in (await submit(asked, "continue", "csrf", "agreed")).text
    assert (tmp_path / "ledger").read_text() == '["email", "a@example.com", "Hi"]\n'


async def test_an_undo_takes_a_missing_variable_from_a_clients_file_and_never_goes_without(tmp_path, scratch_home):
    journal, variables = str(default_path()), {"SHOP_URL": "staging"}
    arguments = [shop_module.__file__, str(tmp_path), journal]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=variables)) as agent:
        await agent.call_tool("charge", {"invoice": 1, "cents": 5})
    with link_on_a_terminal(journal) as link:
        async with http_client(base_url=link.partition("?")[0], follow_redirects=True) as web:
            await web.get(link)
            form = {"csrf": field(await web.get("timeline"), "csrf"), "since": "1h"}
            preview = (await web.post("undo", data=form)).text
            assert "SHOP_URL is missing here" in preview and "Start it without" not in preview
            servers = {"shop": {"command": "shop", "env": variables}}
            (scratch_home / ".claude.json").write_text(json.dumps({"mcpServers": servers}))
            assert "1 step would be undone" in (await web.post("undo", data=form)).text
