"""Event loops that share one thread and one virtual clock. A seed decides which of them runs next."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

LATENESS_MAX = 0.1  # every timer is a little late, which also thins out the engine's polling


class Numbered:
    """Hashes by creation order, so that a set of futures iterates alike in every replay."""

    def __hash__(self):
        return self.number


class Future(Numbered, asyncio.Future):
    pass


class Task(Numbered, asyncio.Task):
    def __init__(self, coroutine, loop, context):
        self.number = next(loop.scheduler.numbers)
        super().__init__(coroutine, loop=loop, context=context)


class Callback:
    __slots__ = ("args", "context", "function", "loop")

    def __init__(self, loop, function, args, context):
        self.loop, self.function, self.args = loop, function, args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.function = None


class Loop(asyncio.AbstractEventLoop):
    """One process's loop. While it is `frozen`, none of that process's code runs."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.ready = deque()
        self.frozen = False
        self.tasks = []
        # The timers of these tasks fire only on `tick`, so that an idle process costs nothing.
        self.pollers = ()
        self._ticks = []
        scheduler.loops.append(self)

    def time(self):
        return self.scheduler.time

    def get_debug(self):
        return False

    def get_task_factory(self):
        return None

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        pass

    def create_future(self):
        future = Future(loop=self)
        future.number = next(self.scheduler.numbers)
        return future

    def create_task(self, coroutine, *, name=None, context=None, **_):
        self.tasks.append(task := Task(coroutine, self, context))
        return task

    def call_soon(self, function, *args, context=None):
        self.ready.append(callback := Callback(self, function, args, context))
        return callback

    def call_later(self, delay, function, *args, context=None):
        return self.call_at(self.scheduler.time + delay, function, *args, context=context)

    def call_at(self, when, function, *args, context=None):
        scheduler, callback = self.scheduler, Callback(self, function, args, context)
        if self.pollers and asyncio.current_task(self) in self.pollers:
            self._ticks.append(callback)
        else:
            when += LATENESS_MAX * scheduler.chance.random()
            heapq.heappush(scheduler.timers, (when, next(scheduler.numbers), callback))
        return callback

    def tick(self):
        self.ready.extend(self._ticks)
        self._ticks.clear()

    def run_once(self):
        asyncio._set_running_loop(self)
        ready = self.ready
        for _ in range(len(ready)):
            callback = ready.popleft()
            if callback.function is not None:
                callback.context.run(callback.function, *callback.args)
            if self.frozen:
                break


class Scheduler:
    def __init__(self, chance):
        self.chance = chance
        self.time = 0.0
        self.timers = []
        self.loops = []
        self.numbers = itertools.count(1)

    def run_until(self, is_over, turns):
        """False if it is not over within that many turns, or if nothing can run any more."""
        for _ in range(turns):
            if is_over():
                return True
            if runnable := [loop for loop in self.loops if loop.ready and not loop.frozen]:
                runnable[int(self.chance.random() * len(runnable))].run_once()
            elif not self.timers:
                break
            else:
                when, _, callback = heapq.heappop(self.timers)
                if callback.function is not None:
                    self.time = max(self.time, when)
                    callback.loop.ready.append(callback)
        return False

    def close(self):
        """Let every task end, so that none is left for the garbage collector to run in a later history."""
        for loop in self.loops:
            loop.frozen = False
            for _ in range(100):
                loop.tasks = [task for task in loop.tasks if not task.done()]
                if not loop.tasks:
                    break
                for task in loop.tasks:
                    task.cancel()
                loop.run_once()
        asyncio._set_running_loop(None)
