"""The floor under sagaflow-mcp itself: the statements and commits that it made, made again with no engine.

Run as: own_sql.py FOLDER SECONDS WORKLOAD...
"""

import asyncio
import json
import sys
import time
from pathlib import Path

import contestants

from sagaflow_mcp.journal.sqlite import SqliteDriver


class Recording(SqliteDriver):
    def __init__(self, path):
        super().__init__(path)
        self.transactions = []

    def begin(self, *, sync, wait):
        execute, statements = super().begin(sync=sync, wait=wait), []
        self.transactions.append((sync, statements))

        def recorded(sql, params):
            statements.append((sql, params))
            return execute(sql, params)

        return recorded


def seconds_to_repeat(transactions, driver):
    started = time.perf_counter()
    for sync, statements in transactions:
        execute = driver.begin(sync=sync, wait=0)
        for sql, params in statements:
            execute(sql, params).fetchall()
        driver.commit()
    return time.perf_counter() - started


async def main(folder, seconds, *workloads):
    recording, bare = Recording(Path(folder, "recorded.db")), SqliteDriver(Path(folder, "repeated.db"))
    bare.open(0)
    saga, rates = await contestants.sagaflow(Path(folder), recording), {}
    for workload in ("one", *workloads):  # the first warms up
        first = next(contestants.numbers)
        await contestants.rate(saga, float(seconds) / 2, *contestants.WORKLOADS[workload])
        sagas, transactions, recording.transactions = next(contestants.numbers) - first - 1, recording.transactions, []
        rates[workload] = sagas / seconds_to_repeat(transactions, bare)
    dump = "SELECT * FROM saga_step ORDER BY position"
    if await bare.fetch(dump, ()) != await recording.fetch(dump, ()):
        raise SystemExit("the repeated statements left other rows")
    await bare.close()
    print(json.dumps({workload: rates[workload] for workload in workloads}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
