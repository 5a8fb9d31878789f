import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests.deploy.relay import Relay


@pytest.fixture
def url(postgres):
    return postgres.new_journal()


@pytest.fixture
def relay(postgres):
    with closing(Relay(postgres)) as relay:
        yield relay


@pytest.fixture
def command():
    """Starts `sagaflow-mcp`. What is still running is killed after the test."""
    started = []

    def start(*arguments, **environment):
        line = [sys.executable, "-m", "sagaflow_mcp", *map(str, arguments)]
        started.append(subprocess.Popen(line, env={**os.environ, **environment}, stdin=subprocess.DEVNULL))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
