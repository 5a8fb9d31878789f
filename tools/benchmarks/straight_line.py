"""What a fast path could reach: this one saga written straight through, with our rows and commits and no engine.

It keeps only the library calls that the promises need: pydantic for each call's arguments, JSON and a look for secrets
for each value, and a task for each step so that cancelling cannot cut one off. It has no hooks, keys or recovery.
Run as: straight_line.py FOLDER SECONDS WORKLOAD...
"""

import asyncio
import secrets
import sys
import time

import contestants
from pydantic import create_model

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.sqlite import SqliteDriver
from sagaflow_mcp.journal.transaction import insert_into
from sagaflow_mcp.model.masking import may_hold_secret
from sagaflow_mcp.model.records import Event, Run, Step, new_run_id
from sagaflow_mcp.model.values import decode, encode

OWNER, TARGET, CALLER = "o" * 22, "t" * 32, ("default", "root")
ADD_RUN = insert_into("saga_run", Run._fields[: Run._fields.index("wake_at")])
ADD_STEP = insert_into("saga_step", Step._fields[: Step._fields.index("began")])
ADD_EVENT = insert_into("saga_outbox", Event._fields)
MOVE_STEP = "UPDATE saga_step SET status = ?, ended_at = ?, result = ?, detail_json = ? WHERE position = ?"
MOVE_RUN = "UPDATE saga_run SET status = ?, phase = ?, ended_at = ? WHERE id = ?"
GOES_FORWARD = queries.goes_forward("", "").sql
BEFORE_NEW_STEPS = [(query.sql, query.params) for query in (queries.setting("paused"), queries.last_position())]
check_trip = create_model("Trip", number=int, fails=bool).__pydantic_validator__.validate_python
check_booking = create_model("Booking", number=int, position=int, fails=bool).__pydantic_validator__.validate_python


def pack(value):
    may_hold_secret(text := encode(value))
    return text


def move(position, status, result=None, detail=None):
    return MOVE_STEP, (status, time.time(), result, detail and encode(detail), position)


class StraightLine:
    def __init__(self, folder):
        self.driver, self.loop = SqliteDriver(folder / "straight.db"), asyncio.get_running_loop()
        self.driver.open(0)
        self.waiting, self.futures, self.sync, self.adds_steps = [], [], False, False
        self.in_flight = self.position = 0

    def write(self, *statements, sync):
        self.waiting += statements
        self.sync |= sync
        self.futures.append(future := self.loop.create_future())
        if self.in_flight == 1:
            self.commit()
        elif len(self.futures) == 1:
            self.loop.call_soon(self.commit)
        return future

    def commit(self):
        execute = self.driver.begin(sync=self.sync, wait=0)
        for sql, params in BEFORE_NEW_STEPS + self.waiting if self.adds_steps else self.waiting:
            execute(sql, params).fetchall()
        self.driver.commit()
        for future in self.futures:
            future.set_result(None)
        self.waiting, self.futures, self.sync, self.adds_steps = [], [], False, False

    def new_step(self, run_id, seq, tool, kind, arguments):
        self.position, self.adds_steps = max(self.position + 1, int((now := time.time()) * 1e6)), True
        place = (self.position, f"{run_id}-{seq}", run_id, seq, "bench", TARGET, *CALLER)
        return self.position, (ADD_STEP, (*place, tool, tool, kind, "started", now, pack(arguments), 0, None, OWNER))

    async def book(self, run_id, seq, arguments):
        position, intent = self.new_step(run_id, seq, "book", "step", arguments)
        await self.write((GOES_FORWARD, (OWNER, run_id)), intent, sync=True)
        try:
            result = pack(contestants.effect(**arguments))
        except contestants.SoldOut as error:
            await self.write(move(position, "failed", detail={"error": repr(error)}), sync=False)
            raise
        await self.write(move(position, "completed", result), sync=False)
        return position, result

    async def trip(self, arguments):
        run_id = new_run_id(now := time.time(), secrets.randbits(40))
        head, opening = self.new_step(run_id, 0, "trip", "saga", arguments)
        run = (run_id, "bench", TARGET, *CALLER, "inline", "trip", now, now, "running", "open", 0, None, OWNER)
        await self.write((ADD_RUN, run), opening, sync=False)
        booked, undone, status = [], [], "completed"
        try:
            for place in range(3):
                booking = vars(check_booking({**arguments, "position": place}))
                booked.append(await self.loop.create_task(self.book(run_id, place + 1, booking)))
        except contestants.SoldOut:
            status, undo = "compensated", {"undo": {"run_id": run_id, "at": time.time()}}
            await self.write((MOVE_RUN, ("running", "unwinding", None, run_id)), sync=False)
            for position, result in reversed(booked):
                await self.write(*undone, move(position, "undoing", result, undo), sync=True)
                contestants.undos.append(decode(result))
                undone = [move(position, "undone", result, undo)]
        ending = encode({"run_id": run_id, "name": "trip", "outcome": status})
        await self.write(
            *undone,
            move(head, "failed" if undone else "completed", pack(None)),
            (MOVE_RUN, (status, "open", time.time(), run_id)),
            (ADD_EVENT, ("bench", f"{run_id}:{status}", run_id, *CALLER, f"saga.{status}", now, ending)),
            sync=True,
        )

    async def saga(self, number, fails):
        self.in_flight += 1
        await self.loop.create_task(self.trip(vars(check_trip({"number": number, "fails": fails}))))
        self.in_flight -= 1


async def straight_line(folder):
    return StraightLine(folder).saga


if __name__ == "__main__":
    asyncio.run(contestants.main(straight_line, *sys.argv[1:]))
