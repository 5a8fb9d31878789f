"""Real servers on loopback, for the tests and the benchmarks: PostgreSQL, Temporal and nginx."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

_EMPTY = """DO $$ DECLARE name text; BEGIN
    FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = current_schema() AND tablename !~ 'format$' LOOP
        EXECUTE format('DELETE FROM %I', name);
    END LOOP;
END $$"""


class NotInstalled(Exception):
    pass


def program(name):
    folders = [os.environ["PATH"], "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    found = os.environ.get(f"SAGAFLOW_TEST_{name.upper()}") or shutil.which(name, path=os.pathsep.join(folders))
    if not found:
        raise NotInstalled(f"{name} is not installed: see the scripts in .ci/install/")
    return found


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.05)
    return result


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Postgres:
    """A new cluster whose default collation is not byte order, like most in production."""

    PASSWORD = "test-only-password"

    def __init__(self, **settings):
        self._postgres, initdb = program("postgres"), program("initdb")
        self.port = free_port()
        self.url = f"postgresql://sagaflow:{self.PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.folder = Path(tempfile.mkdtemp(prefix="sagaflow-postgres-"))
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "port": self.port, **settings}
        self._reused = None
        self._as = {"cwd": self.folder}
        (self.folder / "password").write_text(self.PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self._as["user"] = "nobody"
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, "nobody")
        options = ["-U", "sagaflow", "--pwfile=password", "-A", "password", "-E", "UTF8", "--locale=C", "--no-sync"]
        options += ["--locale-provider=icu", "--icu-locale=en-US"]
        subprocess.run([initdb, "-D", "data", *options], check=True, stdout=subprocess.DEVNULL, **self._as)
        self.start()

    def start(self):
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen([self._postgres, "-D", "data", *options], stderr=log, **self._as)
        wait_until(self._answers, "PostgreSQL to start")

    def _answers(self):
        import psycopg

        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.sql("SELECT 1")
        except psycopg.OperationalError:
            return False

    def stop(self, *, crash=False):
        self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._process.wait(90)

    def sql(self, statement, url=None):
        import psycopg  # slow to import, and most tests need no server

        with psycopg.connect(url or self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_journal(self):
        """The URL of an empty schema."""
        name = f"j{uuid.uuid4().hex}"
        self.sql(f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"

    def empty_journal(self):
        """Like `new_journal`, but the last one's tables are emptied and used again: making them is the slow part."""
        if self._reused is None:
            self._reused = self.new_journal()
        self.sql(_EMPTY, self._reused)
        return self._reused

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        shutil.rmtree(self.folder, ignore_errors=True)


class Child:
    """A server that is ready once it listens on its port."""

    def __init__(self, command, port, **options):
        self.port, self.address = port, f"127.0.0.1:{port}"
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)

    def __enter__(self):
        try:
            wait_until(lambda: self.process.poll() is not None or is_listening(self.port), self.process.args[0])
            assert self.process.poll() is None, f"{self.process.args} ended at once"
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def temporal(port=None):
    port = port or free_port()
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    return Child([*command, "--log-level", "never"], port, stdout=subprocess.DEVNULL)


def nginx(config, folder, port):
    path = Path(folder) / "nginx.conf"
    path.write_text(config)
    return Child([program("nginx"), "-p", str(folder), "-c", str(path), "-e", "error.log"], port)
