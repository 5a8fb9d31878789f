import subprocess
import sys
from pathlib import Path

import pytest

from tests.proxy.support import SERVERS


@pytest.mark.timeout(600)
def test_every_check_that_passes_directly_passes_through_the_proxy(monkeypatch):
    if not (SERVERS / "node_modules/@modelcontextprotocol/conformance").exists():
        pytest.skip("the conformance suite is not installed: source .ci/install/servers.sh")
    monkeypatch.setenv("SAGAFLOW_TEST_SERVERS", str(SERVERS))
    tool = Path(__file__).parents[2] / "tools/conformance.py"
    ran = subprocess.run([sys.executable, tool, "--upstream", "stdio"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
