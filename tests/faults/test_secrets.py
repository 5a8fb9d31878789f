"""Planted secrets reach no output, log, event, index, database file or WAL, and the work that needs them is done."""

import json
import logging
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from mcp import Client
from pydantic import BaseModel, Secret, SecretBytes, SecretStr, field_validator

from sagaflow_mcp import Observer, Refused, SagaError, SagaFlow, SagaFlowError, current_step, step, wait_for_event
from tests.faults.support import eventually

MARK = "zqplanted"
SECRET, OTHER = f"Aa1{MARK}One", f"Bb2{MARK}Two"


class Watch(Observer, logging.Handler):
    """A flow, and everything that anyone could see of it apart from a caller's own result."""

    def __init__(self, path):
        logging.Handler.__init__(self)
        self.path, self.seen, self.ledger = path, [], []
        self.on_step = self.on_run = self.seen.append
        self.flow = self.new_flow()

    def new_flow(self):
        return SagaFlow("desk", journal=self.path, sink=self.seen.extend, observers=[self])

    def emit(self, record):
        self.seen.append(self.format(record))

    async def check(self, flow=None):
        flow = flow or self.flow
        steps = (await flow.history(reads=True, limit=100))["steps"]
        for one in steps:
            self.seen += [one, await flow.inspect(one["step_id"]), await flow.call("saga_show", {"id": one["step_id"]})]
            with suppress(SagaFlowError):  # a read outside a saga has no run
                self.seen += [await flow.inspect(one["run_id"]), await flow.explain(one["run_id"])]
        await flow.engine.journal.index()
        assert self.rows(f"SELECT rowid FROM saga_words('{SECRET} OR {OTHER}')") == []
        await eventually(lambda: not self.rows("SELECT 1 FROM saga_outbox"))
        assert [item for item in self.seen if MARK in repr(item).lower()] == []
        for file in filter(Path.is_file, self.path.parent.rglob("*")):
            assert MARK.encode() not in read_aside(file).lower(), file.name
        return steps

    def rows(self, sql):
        with closing(sqlite3.connect(self.path)) as database:
            return database.execute(sql).fetchall()


def read_aside(file):
    """In another process: closing a database file here would drop this process's locks on it."""
    script = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())"
    if file.suffix not in (".db", ".db-shm"):
        return file.read_bytes() if file.stat().st_size else b""
    return subprocess.run([sys.executable, "-IS", "-c", script, file], capture_output=True, check=True).stdout


@pytest.fixture
def watch(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    watching = Watch(tmp_path / "journal.db")
    logging.getLogger().addHandler(watching)
    yield watching
    logging.getLogger().removeHandler(watching)


def nothing(_):
    return None


class Login(BaseModel):
    user: str
    phrase: SecretStr


# The parameter's type, the argument, the tool's `secrets=`.
PLANTINGS = {
    "nested and in mixed case": (dict, {"a": [{"PassWord": SECRET}], "b": {"X-API-KEY": OTHER}}, ()),
    "SecretStr": (SecretStr, SECRET, ()),
    "SecretStr in a model": (Login, {"user": "clerk", "phrase": SECRET}, ()),
    "a list of SecretStr": (list[SecretStr], [SECRET, OTHER], ()),
    "Secret of a dict": (Secret[dict[str, str]], {"a": SECRET}, ()),
    "a URL's password": (str, f"postgres://app:{SECRET}@db.example/shop", ()),
    "a URL's query": (str, f"https://api.example/v1?access_token={SECRET}", ()),
    "secrets=": (str, SECRET, ["given"]),
    "in a large value": (dict, {"text": "word " * 2000, "token": SECRET}, ()),
}
plantings = pytest.mark.parametrize(("kind", "argument", "fields"), PLANTINGS.values(), ids=PLANTINGS)


def reveal(value):
    if isinstance(value, Login):
        return {"user": value.user, "phrase": reveal(value.phrase)}
    if isinstance(value, list):
        return list(map(reveal, value))
    return value.get_secret_value() if hasattr(value, "get_secret_value") else value


def declare(flow, ledger, kind, fields):
    """Tools that echo the planted secret wherever they can."""
    place = {}

    def undo(result):
        ledger.append(("undo", result, reveal(current_step().args["given"])))
        if sum(entry[0] == "undo" for entry in ledger) == 1:
            raise Refused(f"not yet, {SECRET}")
        place.clear()

    @flow.step(
        undo=undo,
        secrets=fields,
        state=lambda: f"set with {SECRET}" if len(ledger) in (1, 2) else "unset",
        resource=lambda: f"account {SECRET}",
        key=lambda: SECRET,
        announce=lambda result: ("linked", {"said": result}),
    )
    def link(given: kind) -> str:
        ledger.append(("link", reveal(given)))
        return f"linked with {SECRET}"

    @flow.irreversible(secrets=fields, preview=lambda: f"will send {SECRET}")
    def send(given: kind, to: str) -> dict[str, str]:
        ledger.append(("send", reveal(given), to))
        return {SECRET: f"sent with {SECRET}"}

    @flow.step(undo=nothing, secrets=fields)
    def fail(given: kind, refuse: bool) -> None:
        raise (Refused if refuse else ConnectionError)(f"{SECRET!r} was not accepted")

    @flow.read(secrets=fields)
    def look(given: kind, fails: bool) -> str:
        if fails:
            raise LookupError(f"nothing for {SECRET}")
        return SECRET


@plantings
async def test_42_a_planted_secret_is_in_no_record_and_a_later_flow_still_has_it(watch, kind, argument, fields):
    declare(watch.flow, watch.ledger, kind, fields)
    async with Client(watch.flow.server) as client:

        async def call(tool, **more):
            return await client.call_tool(tool, {"given": argument, **more})

        linked, replayed = await call("link"), await call("link")
        assert linked.content[0].text == replayed.content[0].text == f"linked with {SECRET}"
        assert (await call("look", fails=False)).content[0].text == SECRET
        errors = [await call("fail", refuse=True), await call("fail", refuse=False), await call("look", fails=True)]
        errors += [await call("fail", refuse=False), await call("fail", refuse=SECRET)]
        assert all(error.is_error for error in errors)
        proposed = await call("send", to="ops")
        watch.seen += [*errors, proposed, linked.meta]
        assert len(await watch.check()) == 6

    later = watch.new_flow()
    declare(later, watch.ledger, kind, fields)
    async with later:
        watch.seen.append(report := await later.undo(linked.meta["sagaflow/receipt"]["step_id"]))
        assert report["standing"] == []
        watch.seen.append(await later.approve(proposed.meta["sagaflow/receipt"]["step_id"], by="reviewer"))
        await watch.check(later)
    undone = ("undo", f"linked with {SECRET}", argument)
    assert watch.ledger == [("link", argument), undone, undone, ("send", argument, "ops")]


@plantings
async def test_an_edit_keeps_the_secret_and_keeps_it_hidden(watch, kind, argument, fields):
    declare(flow := watch.flow, watch.ledger, kind, fields)
    async with flow:
        step_id = (await flow.call("send", {"given": argument, "to": "ops"})).receipt["step_id"]
        edited = {**(await flow.inspect(step_id))["arguments"], "to": "finance"}
        watch.seen.append(await flow.approve(step_id, by="reviewer", arguments=edited, reason=f"token={OTHER}"))
        await watch.check()
    assert watch.ledger == [("send", argument, "finance")]


@pytest.mark.parametrize("kind", [SecretStr, str])
async def test_a_secret_that_an_approver_adds_is_hidden(watch, kind):
    flow = watch.flow

    @flow.irreversible(secrets=["phrase"] if kind is str else [])
    def send(to: str, phrase: kind | None = None) -> None:
        watch.ledger.append(reveal(phrase))

    async with flow:
        step_id = (await flow.call("send", {"to": "ops"})).receipt["step_id"]
        await flow.approve(step_id, by="reviewer", arguments={"to": "ops", "phrase": kind(SECRET)})
        await watch.check()
    assert watch.ledger == [SECRET]


async def test_a_result_given_to_resolve_is_masked_as_the_tools_own_would_be(watch):
    flow = watch.flow

    @flow.step(undo=watch.ledger.append, secrets=["code"])
    def link(phrase: SecretStr) -> dict[str, str]:
        raise TimeoutError

    async with flow:
        with pytest.raises(SagaFlowError) as raised:
            await flow.call("link", {"phrase": SECRET})
        result = {"said": f"linked {SECRET}", "code": OTHER}
        await flow.resolve(raised.value.receipt["step_id"], applied=True, by="reviewer", result=result)
        await flow.undo(raised.value.receipt["step_id"])
        await watch.check()
    assert watch.ledger == [result]


async def test_a_secret_that_first_appears_in_a_result_or_a_state(watch):
    flow = watch.flow

    def undo(result):
        raise ConnectionError(f"cannot go from {result['accessToken']} to {current_step().before.get_secret_value()}")

    def current() -> SecretStr:
        return SecretStr(OTHER)

    @flow.step(undo=undo, state=current, announce=lambda result: ("issued", {"value": result["accessToken"]}))
    def issue() -> dict[str, str]:
        return {"accessToken": SECRET, "said": f"use {SECRET}"}

    async with flow:
        issued = await flow.call("issue")
        assert issued.value["accessToken"] == SECRET
        watch.seen.append(report := await flow.undo(issued.receipt["step_id"]))
        assert "cannot go from *** to ***" in report["standing"][0]["reason"]
        await watch.check()


async def test_secret_bytes_are_hidden_when_echoed_as_text(watch):
    @watch.flow.step(undo=nothing)
    def sign(material: SecretBytes) -> str:
        return material.get_secret_value().decode()

    async with watch.flow:
        assert (await watch.flow.call("sign", {"material": SECRET})).value == SECRET
        await watch.check()


async def test_goals_and_validation_errors(watch):
    class Account(BaseModel):
        password: str
        phrase: SecretStr = SecretStr("")

        @field_validator("password")
        @classmethod
        def strong(cls, value):
            raise ValueError(f"{value} is too weak")

    @watch.flow.step(undo=nothing)
    def register(account: Account, age: int = 0) -> None: ...

    async with Client(watch.flow.server) as client:
        goal = f"move postgres://app:{SECRET}@db.example/shop, password: {OTHER}"
        run = (await client.call_tool("saga_begin", {"goal": goal})).structured_content["run_id"]
        for arguments in ({"account": {"password": SECRET}}, {"account": [SECRET], "age": OTHER}):
            watch.seen.append(error := await client.call_tool("register", {**arguments, "saga_run_id": run}))
            assert error.content[0].text.startswith("invalid_arguments")
        watch.seen.append(shown := await watch.flow.inspect(run))
        assert "postgres://app:***@db.example/shop" in json.dumps(shown)
        await watch.check()


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("source", ["argument", "step", "read"])
async def test_a_secret_stays_hidden_as_a_saga_hands_it_on(watch, source, durable):
    flow = watch.flow

    def undo(result):
        watch.ledger.append(result)

    @flow.read
    async def fetch() -> dict[str, str]:
        return {"token": SECRET}

    @flow.step(undo=undo)
    async def use(value: str) -> str:
        return f"used {value}"

    @flow.saga(durable=durable)
    async def setup(phrase: SecretStr) -> None:
        if source == "argument":
            secret = phrase.get_secret_value()
        else:
            secret = (await (fetch() if source == "read" else step("issue", lambda: {"token": SECRET}, nothing)))[
                "token"
            ]
        await use(secret)
        await step("echo", lambda: f"echo {secret}", undo)
        raise ValueError(f"{secret} was not accepted")

    async with flow:
        with pytest.raises(SagaError, match="was not accepted") as raised:
            await setup(SecretStr(SECRET if source == "argument" else OTHER))
        watch.seen.append(str(raised.value))
        await watch.check()
    assert watch.ledger == [f"echo {SECRET}", f"used {SECRET}"]


@pytest.mark.parametrize("payload", [{"Password": SECRET}, {"code": SecretStr(SECRET)}], ids=["named", "SecretStr"])
async def test_a_signals_secret_reaches_the_saga_and_no_record(watch, payload):
    flow = watch.flow

    @flow.saga(durable=True)
    async def enrol() -> str:
        [secret] = (await wait_for_event("code")).values()
        await wait_for_event("go on")
        return await step("use", lambda: f"used {secret}", nothing)

    async with flow:
        handle = await enrol.start()
        await flow.signal(handle.run_id, "code", payload)
        await flow.signal(handle.run_id, "go on")
        assert await handle.result(60) == f"used {SECRET}"
        await watch.check()


async def test_the_check_sees_a_secret_that_nothing_marks(watch):
    @watch.flow.step(undo=nothing)
    def note(text: str) -> None: ...

    async with watch.flow:
        await watch.flow.call("note", {"text": OTHER})
        with pytest.raises(AssertionError):
            await watch.check()
        assert MARK.encode() in read_aside(Path(f"{watch.path}-wal"))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes")
@pytest.mark.parametrize("made_empty", [False, True])
async def test_42_files_are_owner_only_whatever_the_umask(tmp_path, made_empty):
    path, umask = tmp_path / "data" / "journal.db", os.umask(0)
    try:
        if made_empty:
            path.parent.mkdir(0o700)
            path.touch()
        async with SagaFlow("desk", journal=path):
            modes = {file.name: file.stat().st_mode & 0o077 for file in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert {"data", "journal.db", "journal.db-wal", "journal.db-shm", "journal.db.key"} < modes.keys()
    assert set(modes.values()) == {0}


@pytest.mark.parametrize("padding", [0, 10_000])
async def test_an_argument_that_only_the_result_shows_to_be_a_secret_is_masked_then(tmp_path, padding):
    flow, undone = SagaFlow("desk", journal=tmp_path / "journal.db"), []

    @flow.step(undo=lambda: undone.append(current_step().args["new"]))
    def replace(new: str, rest: str) -> str:
        return f"+DB_PASSWORD={new}"

    async with flow:
        step_id = (await flow.call("replace", {"new": SECRET, "rest": "x" * padding})).step_id
        assert (await flow.history(SECRET))["steps"] == []
        await flow.undo(step_id)
    with closing(sqlite3.connect(tmp_path / "journal.db")) as journal:
        rows = [journal.execute(f"SELECT * FROM {table}").fetchall() for table in ("saga_step", "saga_blob")]
    assert (MARK in repr(rows), undone) == (False, [SECRET])
