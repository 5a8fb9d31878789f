"""The desktop notification, with a stand-in for the program that shows it."""

import asyncio
import os
import sys

import pytest

from sagaflow_mcp.server import desktop

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is for notify-send")


@on_linux
async def test_a_burst_of_proposals_gives_one_notice_without_arguments_and_blocks_no_call(shop, tmp_path, monkeypatch):
    shown, gate, program = tmp_path / "shown", tmp_path / "gate", tmp_path / "notify-send"
    program.write_text(f'#!/bin/sh\necho "$@" >> "{shown}"\nwhile [ ! -e "{gate}" ]; do sleep 0.1; done\nexit 1\n')
    program.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("DISPLAY", "none")
    monkeypatch.setenv("SAGAFLOW_NOTIFY", "1")
    monkeypatch.setattr(desktop, "_QUIET_SECONDS", 1000)
    desktop.notify_of_proposals(shop.flow.engine)
    try:
        await shop.call("charge", invoice=1, cents=5)
        ids = [await shop.call("send_email", to=f"{n}@example.com", body="") for n in range(3)]
        async with asyncio.timeout(60):
            while not (shown.exists() and shown.read_text()):
                await asyncio.sleep(0.05)
    finally:
        gate.touch()
    [line] = shown.read_text().splitlines()
    assert "send_email on shop" in line and ids[0] in line and "example.com" not in line


async def test_it_is_off_under_pytest_and_when_turned_off(shop, monkeypatch):
    desktop.notify_of_proposals(shop.flow.engine)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    monkeypatch.setenv("SAGAFLOW_NOTIFY", "0")
    desktop.notify_of_proposals(shop.flow.engine)
    assert not shop.flow.engine.config.observers
    monkeypatch.delenv("SAGAFLOW_NOTIFY")
    desktop.notify_of_proposals(shop.flow.engine)
    assert len(shop.flow.engine.config.observers) == 1


def test_text_is_never_part_of_a_script_or_read_as_markup():
    text = '-x <b>"$(a)"</b> \\074'
    assert desktop.command_for(text, "linux", {}) is None
    assert desktop.command_for(text, "linux", {"DISPLAY": "none"})[-1] == '-x &lt;b&gt;"$(a)"&lt;/b&gt; \\\\074'
    *script, argument = desktop.command_for(text, "darwin", {})
    assert argument == text and "$(a)" not in " ".join(script + desktop.command_for(text, "win32", {}))
