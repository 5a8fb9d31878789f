"""The one workflow, the same for every saga. It sees a run's id and its next pause, and none of its data."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

DRIVE = "sagaflow-drive"
WAKE = "wake"
HEARTBEAT_TIMEOUT = timedelta(seconds=3)
_RETRY = RetryPolicy(initial_interval=timedelta(seconds=0.5), maximum_interval=timedelta(seconds=10))
_DRIVE_TIMEOUT = timedelta(days=365)


@workflow.defn(name="sagaflow-run", sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        while not workflow.info().is_continue_as_new_suggested():
            self._woken = False
            # Safe to retry: the journal, not Temporal, decides what is still to be done.
            pause: float | None = await workflow.execute_activity(
                DRIVE,
                run_id,
                start_to_close_timeout=_DRIVE_TIMEOUT,
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRY,
            )
            if pause is None:
                return
            if pause > 0:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._woken, timeout=pause)
        workflow.continue_as_new(run_id)
