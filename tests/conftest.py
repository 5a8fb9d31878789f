"""Every test gets its own home folder and journal. In CI a skipped test is a failure."""

import os

import pytest
from hypothesis import settings

from sagaflow_mcp.testing.clock import ManualClock

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def scratch_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    for name in ("HOME", "USERPROFILE", "APPDATA", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(home))
    for name in list(os.environ):
        if name.startswith(("XDG_", "SAGAFLOW_")) and not name.startswith("SAGAFLOW_TEST_"):
            monkeypatch.delenv(name)
    return home


@pytest.fixture
def journal(tmp_path):
    """Where a behaviour test keeps its journal: what `journal=` and SAGAFLOW_JOURNAL take."""
    return str(tmp_path / "journal.db")


@pytest.fixture
def clock():
    return ManualClock()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report
