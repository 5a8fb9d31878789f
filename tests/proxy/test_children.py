"""The upstream's process: its environment, its death, and its end."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from sagaflow_mcp.proxy.policy import SetupError
from tests.proxy.support import SAGAFLOW, UNDOABLE, WITH_STATE, receipt, text, until


async def about(agent):
    return json.loads(text(await agent.call("about")))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_configured_variables_are_laid_over_the_proxys_own(wrap, ledger, monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    monkeypatch.setenv("SAGAFLOW_KEY", "k" * 40)
    policy = f'[upstreams.desk]\ncommand = {json.dumps(ledger.server())}\nenv = {{ ADDED = "${{INHERITED}}!" }}'
    async with wrap((), policy) as agent:
        seen = (await about(agent))["env"]
    assert (seen["PATH"], seen["INHERITED"], seen["ADDED"]) == (os.environ["PATH"], "yes", "yes!")
    assert "SAGAFLOW_KEY" not in seen


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["no-such-program"], "no-such-program"),
        ([sys.executable, "-Sc", "raise SystemExit('no ' + 'licence')"], "stderr ended:\nno licence"),
        ([sys.executable, "-Sc", "import time; time.sleep(100)"], "no answer in 1 s"),
    ],
)
async def test_an_upstream_that_will_not_start_is_named(wrap, command, said):
    patience = 1 if "no answer" in said else 60
    with pytest.raises(SetupError, match=f"(?s)upstream broken .*did not start.*{said}"):
        async with wrap((), f"[upstreams.broken]\ncommand = {json.dumps(command)}\nstart_timeout = {patience}"):
            pass


async def test_a_dead_upstream_is_restarted_without_its_helpers(wrap, ledger):
    async with wrap(ledger.server("helpers"), UNDOABLE) as agent:
        first = await about(agent)
        psutil.Process(first["pid"]).kill()
        await until(agent.proxy.tools["about"].upstream._lost.is_set)
        await agent.do("open_ticket", title="a")
        await until(lambda: all(map(is_gone, first["helpers"][: 2 if sys.platform == "linux" else 1])))
        assert (await about(agent))["pid"] != first["pid"]


@pytest.mark.parametrize(
    ("policy", "fault", "status", "effects"),
    [
        (UNDOABLE, "refuse", "failed", 0),
        (UNDOABLE, "fail early", "unknown", 0),
        (UNDOABLE, "die late", "unknown", 1),
        (WITH_STATE, "fail early", "failed", 0),
        (WITH_STATE, "die early", "failed", 0),
        (WITH_STATE, "fail late", "unknown", 1),
        (WITH_STATE + 'happened = "now"', "die late", "completed", 1),
        (WITH_STATE + "timeout = 2", "slow", "unknown", 0),
        ("local = false" + WITH_STATE, "fail early", "unknown", 0),
    ],
    ids=lambda value: str(value).strip()[-14:],
)
async def test_an_error_is_a_failure_only_when_that_is_certain(wrap, ledger, policy, fault, status, effects):
    async with wrap(ledger.server(), policy) as agent:
        for _ in range(2):
            result = await agent.call("open_ticket", title="a", fault=fault)
            assert receipt(result)["status"] == status, text(result)
    assert len(ledger("opened")) == effects


@pytest.mark.parametrize("ending", ["stdin", "SIGINT", "SIGKILL"])
async def test_no_descendant_outlives_the_proxy(ledger, journal, ending):
    command = [*SAGAFLOW, "wrap", "--journal", journal, "--", *ledger.server("helpers", "linger")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {"sampling": {}}}
            params = {"name": "about", "_meta": {f"io.modelcontextprotocol/{k}": v for k, v in meta.items()}}
            request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            print(json.dumps(request), file=proxy.stdin, flush=True)
            seen = json.loads(json.loads(proxy.stdout.readline())["result"]["content"][0]["text"])
            assert list(seen["client"]) == ["sampling"]
            pids = [seen["pid"], *seen["helpers"]]
            assert len(pids) == 3 and not any(map(is_gone, pids))
            proxy.stdin.close() if ending == "stdin" else proxy.send_signal(getattr(signal, ending))
            proxy.wait(60)
            await until(lambda: all(map(is_gone, pids)))
        finally:
            proxy.kill()


async def test_a_credential_that_the_upstream_echoes_is_not_recorded(wrap, ledger, monkeypatch):
    monkeypatch.setenv("DESK_API_KEY", "plain-looking-words")
    async with wrap(ledger.server(), UNDOABLE) as agent:
        failed = await agent.call("open_ticket", title="a", fault="fail early")
        shown = text(await agent.call("saga_show", id=receipt(failed)["step_id"]))
    assert "Database error" in shown and "plain-looking-words" not in shown
