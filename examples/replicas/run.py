"""Two replicas on one journal: a retry lands on the second, which also undoes the first one's work after it dies.

SAGAFLOW_JOURNAL=postgresql://USER:PASSWORD@HOST/DATABASE python examples/replicas/run.py [PORT PORT]
"""

import asyncio
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from mcp import Client


async def wait_for(replica: subprocess.Popen[bytes], port: int) -> None:
    while replica.poll() is None:
        try:
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
            return
        except OSError:
            await asyncio.sleep(0.1)
    sys.exit(f"The replica on port {port} did not start.")


async def call(port: int, tool: str, **arguments: object) -> dict:
    async with Client(f"http://127.0.0.1:{port}/mcp") as client:
        result = await client.call_tool(tool, arguments)
    if result.is_error:
        sys.exit(result.content[0].text)
    return result.structured_content


async def main(ports: list[int], ledger: Path) -> None:
    serve = [sys.executable, "-m", "sagaflow_mcp", "serve", str(Path(__file__).with_name("desk.py")), "--stateless"]
    environment = {**os.environ, "LEDGER": str(ledger)}
    replicas = [subprocess.Popen([*serve, "--port", str(port)], env=environment) for port in ports]
    try:
        await asyncio.gather(*map(wait_for, replicas, ports, strict=True))
        invoice = random.randrange(10**6)
        for port in ports:
            receipt = (await call(port, "charge", invoice=invoice, cents=4200))["sagaflow"]
            print(f"charge on port {port}: step {receipt['step_id']}, replayed: {receipt['replayed']}")
        replicas[0].kill()
        report = await call(ports[1], "saga_undo", ids=[receipt["step_id"]])
        print(f"port {ports[0]} is dead; undone on port {ports[1]}: {report['undone']}")
        print("the provider saw:", ledger.read_text(encoding="utf-8").splitlines())
    finally:
        for replica in replicas:
            replica.terminate()
            replica.wait()


if __name__ == "__main__":
    if not os.environ.get("SAGAFLOW_JOURNAL", "").startswith("postgres"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main([int(port) for port in sys.argv[1:3]] or [8001, 8002], Path(folder, "ledger.txt")))
