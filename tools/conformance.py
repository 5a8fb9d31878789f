"""Run the official conformance suite on a fixture server, directly and through the proxy, and compare.

Exits 1 if a check that passes directly does not pass through the proxy. Needs `source .ci/install/servers.sh`.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

SERVERS = Path(os.environ.get("SAGAFLOW_TEST_SERVERS") or Path.home() / ".cache/sagaflow-ci/servers")
SUITE = SERVERS / "node_modules/@modelcontextprotocol/conformance/dist/index.js"
NODE = str(SERVERS / "node/bin/node") if (SERVERS / "node/bin/node").exists() else "node"
FIXTURE = [sys.executable, str(Path(__file__).parents[1] / "tests/proxy/fixture_server.py")]
ERAS = ("2025-11-25", "2026-07-28")
Checks = Counter[tuple[str, str]]


@contextmanager
def serving(command: list[str], **environment: str) -> Iterator[str]:
    """The URL of a server whose command says PORT for its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [word if word != "PORT" else str(port) for word in command], env=os.environ | environment
    )
    try:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        else:
            raise SystemExit(f"{command} did not start.")
        yield f"http://127.0.0.1:{port}/mcp"
    finally:
        process.terminate()
        process.wait()


def run_suite(url: str, era: str) -> tuple[Checks, dict[tuple[str, str], str]]:
    """The checks that passed, and what was said of the others."""
    passed, others = Checks(), {}
    with tempfile.TemporaryDirectory() as folder:
        command = [NODE, str(SUITE), "server", "--url", url, "--requirements", era, "--output-dir", folder]
        ran = subprocess.run(command, capture_output=True, text=True)
        for report in Path(folder).rglob("checks.json"):
            scenario = re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", report.parent.name)
            for check in json.loads(report.read_text(encoding="utf-8")):
                if check["status"] == "SUCCESS":
                    passed[scenario, check["id"]] += 1
                elif check["status"] != "INFO":
                    others[scenario, check["id"]] = f"{check['status']}: {check.get('errorMessage', '')}"
    if not passed:
        raise SystemExit(f"No check passed at {url}:\n{ran.stdout[-2000:]}{ran.stderr[-2000:]}")
    return passed, others


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upstream", action="append", choices=["stdio", "http"], help="default: both")
    parser.add_argument("--verbose", action="store_true", help="list what the fixture does not pass directly")
    options, lost_in_all = parser.parse_args(), 0
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        direct = stack.enter_context(serving([*FIXTURE, "PORT"]))
        wrap = [sys.executable, "-m", "sagaflow_mcp", "wrap", "--journal", f"{folder}/journal.db"]
        wrap += ["--http", "--no-console", "--port", "PORT"]
        ways = {"stdio": ["--", *FIXTURE], "http": ["--url", direct]}
        proxies = {way: stack.enter_context(serving(wrap + ways[way])) for way in options.upstream or ways}
        for era in ERAS:
            expected, failed = run_suite(direct, era)
            print(f"{era} directly: {expected.total()} checks pass, {len(failed)} do not")
            for check, said in failed.items() if options.verbose else ():
                print(f"    {'/'.join(check)}: {said[:160]}")
            for way, url in proxies.items():
                passed, others = run_suite(url, era)
                lost = expected - passed
                lost_in_all += lost.total()
                print(f"{era} through the proxy, {way} upstream: {(expected & passed).total()} of them pass")
                for check in lost:
                    print(f"    LOST {'/'.join(check)}: {others.get(check, 'not run')[:300]}")
    sys.exit(lost_in_all > 0)


if __name__ == "__main__":
    main()
