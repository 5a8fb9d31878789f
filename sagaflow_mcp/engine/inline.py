"""An inline saga in the task that opened it: its body, its unwinding, and what its caller is told."""

import asyncio

from sagaflow_mcp.engine import answers, runs, sagas, telling
from sagaflow_mcp.engine.body import Body
from sagaflow_mcp.engine.work import Work
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Closed, Run, Step

_QUICK_UNDO_SECONDS = 0.05


class InlineSaga:
    def __init__(self, work: Work, reply: telling.Reply, head: Step, run: Run, *, is_compared: bool) -> None:
        self._work, self._engine, self._reply, self._head, self._run_id = work, work.engine, reply, head, run.id
        body = self._body = Body(work.engine, run, work.action)
        body.on_journal_away, body.has_caller, body.is_compared = reply.give_unrecorded, reply.is_awaited, is_compared
        self._raised: BaseException | None = None
        self._until_slow: asyncio.TimerHandle | None = None

    async def drive(self) -> Closed | None:
        try:
            closed = await runs.drive_here(self._engine, self._run_id, self._play())
            if closed is not None and closed.run.phase == "unwinding":
                failure = answers.saga_failed(*closed)
                failure.__cause__ = self._raised
                self._reply.give(failure)
            return closed
        finally:
            self._follow()

    async def _play(self) -> bool:
        try:
            head, run, value, self._raised = await sagas.play(self._body, self._work, self._head)
            if run.status == "completed":
                self._reply.give(answers.done(head, value, has_value=True, replayed=False))
            elif run.goes_forward and run.phase == "committed":
                answer = await telling.saga_so_far(self._engine, self._work.action, head, replayed=False)
                answer.value = value
                self._reply.give(answer)
            else:
                self._until_slow = asyncio.get_running_loop().call_later(_QUICK_UNDO_SECONDS, self._follow)
        except BaseException as failure:
            self._reply.give(failure)
            raise
        return run.is_open

    def _follow(self) -> None:
        """An undo that is slow, or is left to others, is followed by a task that can stop waiting for it."""
        timer, self._until_slow = self._until_slow, None
        if timer is None:
            return
        timer.cancel()
        if self._reply.is_awaited():
            try:
                following = self._engine.spawn(self._tell_how_it_ended())
                following.add_done_callback(lambda _: self._reply.future.cancel())  # if closing cut it short
            except JournalError as fault:
                self._reply.give(fault)

    async def _tell_how_it_ended(self) -> None:
        try:
            await runs.finished(self._engine, self._run_id)
            raise await telling.saga_error(self._engine, self._run_id) from self._raised
        except Exception as failure:
            self._reply.give(failure)
