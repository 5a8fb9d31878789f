"""Real replicas behind a real load balancer."""

import asyncio
import itertools
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from mcp import Client

from sagaflow_mcp import SagaFlow
from tests.conftest import started
from tests.deploy.replica_site import SERVER, Site
from tests.sagas.kit import until
from tools import servers

EXAMPLE = Path(__file__).parents[2] / "examples" / "replicas"


def balancer(folder, ports):
    """The example's nginx.conf, on other ports."""
    port, config = servers.free_port(), (EXAMPLE / "nginx.conf").read_text()
    upstreams = "".join(f"server 127.0.0.1:{each} max_fails=0;\n" for each in ports)
    config = re.sub(r"(\s*server 127.0.0.1:800\d max_fails=0;)+", upstreams, config)
    config = config.replace(":8000;", f":{port};").replace("read_timeout 60s", "read_timeout 3s")
    return started(lambda: servers.nginx(config, folder, port))


class Agents:
    """Each sends a call until it has an answer, and then once more, as if that answer had been lost."""

    def __init__(self, address):
        self.url, self.done = f"http://{address}/mcp", False
        self.acknowledged, self.unknown, self.codes, self.replays = {}, set(), set(), 0
        self._numbers = itertools.count()

    async def send(self, tool, **arguments):
        while True:
            result = None
            with suppress(Exception):
                async with asyncio.timeout(30), Client(self.url) as client:
                    result = await client.call_tool(tool, arguments)
            receipt = result and (result.meta or {}).get("sagaflow/receipt")
            self.codes.add(receipt and receipt.get("code"))
            if receipt and receipt.get("code") not in ("not_recorded", "in_progress"):
                return receipt
            await asyncio.sleep(0.1)

    async def book(self, item):
        for _ in range(2):
            receipt = await self.send("book", item=item, idempotency_key=item)
            if receipt["status"] == "completed":
                assert self.acknowledged.setdefault(item, receipt["step_id"]) == receipt["step_id"]
                self.replays += receipt["replayed"]
            else:
                assert receipt["code"] == "outcome_unknown" and item not in self.acknowledged, receipt
                self.unknown.add(item)

    async def work(self):
        while not self.done:
            await self.book(f"item{next(self._numbers)}")

    async def get_further(self):
        target = len(self.acknowledged) + 8
        await until(lambda: len(self.acknowledged) >= target)


async def test_three_replicas_survive_a_kill_a_stop_and_a_database_restart(tmp_path, command):
    site, ports = Site(tmp_path), [servers.free_port() for _ in range(3)]
    with started(servers.Postgres) as postgres, balancer(tmp_path, ports) as nginx:
        url = postgres.new_journal()
        settings = {"SAGAFLOW_JOURNAL": f"{url}&lease=2", "REPLICA_FOLDER": str(tmp_path)}
        replicas = [command("serve", SERVER, "--stateless", "--port", port, **settings) for port in ports]
        await until(lambda: all(map(servers.is_listening, ports)))
        agents = Agents(nginx.address)
        async with asyncio.TaskGroup() as group:
            for _ in range(3):
                group.create_task(agents.work())
            await until(lambda: len({pid for _, _, pid in site.lines}) == 3)

            site.hold("after-killed")
            booking = group.create_task(agents.book("killed"))
            (await site.holder("after-killed", replicas)).kill()
            await booking
            await agents.get_further()

            site.hold("before-stopped")
            booking = group.create_task(agents.book("stopped"))
            stopped = await site.holder("before-stopped", replicas)
            stopped.send_signal(signal.SIGSTOP)
            await booking
            assert {"killed", "stopped"} <= agents.unknown and "+stopped" not in site.effects
            site.release("before-stopped")
            stopped.send_signal(signal.SIGCONT)
            while "stopped" not in agents.acknowledged:
                await agents.book("stopped")
            seen = len(site.lines)
            await until(lambda: str(stopped.pid) in {pid for _, _, pid in site.lines[seen:]})

            for crash in (False, True):
                agents.codes.clear()
                await asyncio.to_thread(postgres.stop, crash=crash)
                await until(lambda: "not_recorded" in agents.codes)
                await asyncio.to_thread(postgres.start)
                await agents.get_further()
            agents.done = True

        assert site.doubled == []
        assert {f"+{item}" for item in agents.acknowledged} <= set(site.effects)
        assert set(site.effects) <= {f"+{item}" for item in {*agents.acknowledged, *agents.unknown}}
        async with SagaFlow("auditor", journal=url) as auditor:
            for step_id in agents.acknowledged.values():
                assert (await auditor.engine.step(step_id)).status == "completed"
    assert agents.replays >= len(agents.acknowledged) - len(agents.unknown)
    print(f"{len(agents.acknowledged)} acknowledged, {agents.replays} replays, unknown: {sorted(agents.unknown)}")


def test_the_two_replica_example(url):
    line = [sys.executable, EXAMPLE / "run.py", str(servers.free_port()), str(servers.free_port())]
    run = subprocess.run(line, env={**os.environ, "SAGAFLOW_JOURNAL": url}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.findall(r"replayed: (\w+)", run.stdout) == ["False", "True"]
    assert re.search(r"saw: \['charged invoice (\d+)', 'refunded invoice \1'\]", run.stdout)
