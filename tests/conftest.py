"""Every test gets its own home folder and journal. In CI a skipped test is a failure.

Behaviour tests run on both journals, and the durable ones on Temporal too.
SAGAFLOW_TEST_BACKENDS=sqlite runs them once.
"""

import os

import pytest
from hypothesis import settings

from sagaflow_mcp.testing.clock import ManualClock
from tools import servers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

BACKENDS = os.environ.get("SAGAFLOW_TEST_BACKENDS", "sqlite,postgres,temporal").split(",")
BEHAVIOUR_FOLDERS = ("tools", "sagas", "console")


def pytest_configure(config):
    config.addinivalue_line("markers", "sqlite_only: it treats the journal as a file, or counts SQLite's own work")
    config.addinivalue_line("markers", "built_in_engine_only: it looks inside the built-in durable engine")


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if "journal" not in metafunc.fixturenames or test.path.parent.name not in BEHAVIOUR_FOLDERS:
        return
    on_temporal = test.path.name.startswith("test_durable") and not test.get_closest_marker("built_in_engine_only")
    backends = [name for name in BACKENDS if name != "temporal" or on_temporal]
    if backends not in ([], ["sqlite"]) and not test.get_closest_marker("sqlite_only"):
        metafunc.parametrize("journal", backends, indirect=True)


def started(make):
    try:
        return make()
    except servers.NotInstalled as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def postgres():
    with started(lambda: servers.Postgres(fsync="off")) as server:
        yield server


@pytest.fixture(scope="session")
def temporal():
    with started(servers.temporal) as server:
        yield server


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
def journal(request, tmp_path, scratch_home, monkeypatch):
    """Where a behaviour test keeps its journal: what `journal=` and SAGAFLOW_JOURNAL take."""
    backend = getattr(request, "param", "sqlite")
    if backend == "temporal":
        monkeypatch.setenv("SAGAFLOW_TEMPORAL", request.getfixturevalue("temporal").address)
    if backend == "sqlite":
        return str(tmp_path / "journal.db")
    return request.getfixturevalue("postgres").empty_journal() + "&lease=2"


@pytest.fixture
def clock():
    return ManualClock()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report
