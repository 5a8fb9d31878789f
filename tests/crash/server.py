"""A real server on real pipes, forked from this process so that it need not import the SDK again."""

import json
import os
import select
import signal
import sys
import traceback

ANSWER_SECONDS = 90


class Died(Exception):
    pass


class Server:
    def __init__(self, serve):
        (its_input, self._input), (self._output, its_output) = os.pipe(), os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.dup2(its_input, 0)
                os.dup2(its_output, 1)
                for descriptor in (its_input, its_output, self._input, self._output):
                    os.close(descriptor)
                sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
                serve()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(its_input)
        os.close(its_output)
        self._received, self._requests = b"", 0

    def _send(self, **message):
        try:
            os.write(self._input, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        except BrokenPipeError:
            raise Died from None

    def listen(self, seconds):
        """Take in what it has written. Raises Died once it is dead."""
        if not select.select([self._output], [], [], seconds)[0]:
            return False
        if not (data := os.read(self._output, 65536)):
            raise Died
        self._received += data
        return True

    def request(self, method, **params):
        self._requests += 1
        self._send(id=self._requests, method=method, params=params)
        while True:
            while b"\n" not in self._received:
                assert self.listen(ANSWER_SECONDS), f"no answer to {method} {params}"
            line, _, self._received = self._received.partition(b"\n")
            if (message := json.loads(line)).get("id") == self._requests:
                assert "result" in message, message
                return message["result"]

    def initialize(self):
        client = {"name": "kill", "version": "1"}
        self.request("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self._send(method="notifications/initialized")

    def call(self, tool, **arguments):
        """The receipt of a write, or the result of one of the agent's tools."""
        result = self.request("tools/call", name=tool, arguments=arguments)
        return result.get("_meta", {}).get("sagaflow/receipt") or result["structuredContent"]

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def end(self):
        """Says whether SIGKILL is what ended it."""
        self.kill()
        status = os.waitpid(self.pid, 0)[1]
        os.close(self._input)
        os.close(self._output)
        return os.waitstatus_to_exitcode(status) == -signal.SIGKILL
