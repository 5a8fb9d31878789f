"""This process's dealings with Temporal: it signals the runs that are due, and drives those that it is handed."""

import asyncio
import time
import uuid
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from sagaflow_mcp.engine import runs
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.observing import logger
from sagaflow_mcp.engine.temporal.workflow import DRIVE, HEARTBEAT_TIMEOUT, WAKE, RunWorkflow
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model.errors import UsageError
from sagaflow_mcp.model.records import Run

_JOURNAL_ID = "journal_id"
_SIGNALS_AT_ONCE = 10
_RUNS_AT_ONCE = 1000
_TASK_TIMEOUT = timedelta(seconds=2)
# Temporal keeps a signal that it has accepted. Repeating those of a backlog often would only slow it further.
_SIGNAL_AGAIN_SECONDS = 60.0
_RECONNECT_SECONDS = 2.0
_CHECK_SECONDS = 5.0
_LOOK_AGAIN_SECONDS = 2.0
_PAUSE_SECONDS_MAX = 86400.0


async def _connect(address: str) -> Client:
    config = ClientConfig.load_client_connect_config()  # Temporal's own settings: namespace, TLS, API key
    config["target_host"] = address
    client = await Client.connect(**config)
    try:
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise UsageError(
                f"Temporal at {address} has no namespace {client.namespace!r}. Create it, or set TEMPORAL_NAMESPACE."
            ) from None
        raise
    return client


async def check_settings(address: str) -> None:
    """Refuse what waiting cannot mend. A Temporal that is only away is waited for later."""
    with suppress(RuntimeError, RPCError, TimeoutError):
        await asyncio.wait_for(_connect(address), _CHECK_SECONDS)


class Dispatcher:
    """A signal that is lost costs only time: the journal shows the run as due until a worker takes it."""

    def __init__(self, engine: Engine, address: str) -> None:
        self._engine, self._address = engine, address
        self._due: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()
        self._signalled: dict[str, float | None] = {}  # the wake-up time that each was last signalled for
        self._forget_at = 0.0
        self._last_fault = ""

    def wake(self, run: Run) -> None:
        now = time.monotonic()
        if now > self._forget_at:
            self._signalled, self._forget_at = {}, now + _SIGNAL_AGAIN_SECONDS
        if self._signalled.get(run.id, -1) != run.wake_at and run.id not in self._queued:
            self._signalled[run.id] = run.wake_at
            self._queued.add(run.id)
            self._due.put_nowait(run.id)

    async def serve(self) -> float:
        """Work until cancelled, or say how long to wait before connecting again."""
        queue = await self._task_queue()
        try:
            client = await _connect(self._address)
            worker = Worker(
                client,
                task_queue=queue,
                workflows=[RunWorkflow],
                activities=[self._drive],
                max_concurrent_activities=_RUNS_AT_ONCE,
                max_cached_workflows=0,  # or a run would wait for the worker that had it last, even a dead one
            )
            await self._work(worker, client, queue)
        except (RuntimeError, RPCError, UsageError) as error:
            self._complain(error)
        return _RECONNECT_SECONDS

    async def _task_queue(self) -> str:
        """Only workers of this server, on this journal, may be handed its runs."""
        engine, new_id = self._engine, uuid.uuid4().hex[:12]

        def journal_id(tx: Transaction) -> str:
            if tx.setting(_JOURNAL_ID) is None:
                tx.put_setting(_JOURNAL_ID, new_id)
            return tx.setting(_JOURNAL_ID) or new_id

        target = f"-{engine.target}" if engine.config.match_target else ""
        return f"sagaflow-{engine.server}-{await engine.journal.write(journal_id)}{target}"

    async def _work(self, worker: Worker, client: Client, queue: str) -> None:
        self._due = asyncio.Queue()  # a queue belongs to one event loop
        self._signalled = {}  # an earlier connection may have ended in the middle of a signal
        for run_id in self._queued:
            self._due.put_nowait(run_id)
        signallers = [asyncio.create_task(self._signal(client, queue)) for _ in range(_SIGNALS_AT_ONCE)]
        running = asyncio.create_task(worker.run())
        running.add_done_callback(lambda task: task.cancelled() or task.exception())  # it may fail as we leave
        try:
            await asyncio.shield(running)
        finally:
            for task in signallers:
                task.cancel()
            if not running.done():
                with suppress(TimeoutError):
                    await asyncio.wait_for(worker.shutdown(), HEARTBEAT_TIMEOUT.total_seconds())

    async def _signal(self, client: Client, queue: str) -> None:
        while True:
            run_id = await self._due.get()
            self._queued.discard(run_id)
            try:
                await client.start_workflow(
                    RunWorkflow.run, run_id, id=run_id, task_queue=queue, start_signal=WAKE, task_timeout=_TASK_TIMEOUT
                )
                self._last_fault = ""
            except RPCError as error:
                self._complain(error)
                await asyncio.sleep(_RECONNECT_SECONDS)
                self._signalled.pop(run_id, None)

    def _complain(self, error: Exception) -> None:
        if str(error) != self._last_fault:
            self._last_fault = str(error)
            logger.warning("Durable runs are waiting for Temporal at %s: %s", self._address, error)

    @activity.defn(name=DRIVE)
    async def _drive(self, run_id: str) -> float | None:
        """Take the run as far as it goes. Gives the seconds until it needs another look, or None once it has ended."""
        engine = self._engine
        await engine.ready()
        # The drive is a task of its own, so Temporal cancelling this never separates an effect from its record.
        driving = runs.drive(engine, run_id)
        while not (await asyncio.wait([driving], timeout=1))[0]:
            activity.heartbeat()
        self._signalled.pop(run_id, None)
        run = await engine.journal.read(queries.run(run_id))
        if run is None or not run.is_open:
            return None
        if run.owner is not None or not runs.can_drive(engine, run):
            return _LOOK_AGAIN_SECONDS
        return _PAUSE_SECONDS_MAX if run.wake_at is None else min(run.wake_at - engine.clock.now(), _PAUSE_SECONDS_MAX)
