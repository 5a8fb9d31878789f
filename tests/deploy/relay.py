"""A network between one replica and the tests' own PostgreSQL, which can be cut, or lose a chosen message."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, postgres):
        self._postgres, self._sockets = postgres, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.is_cut = False
        self.lose_request = self.lose_answer = None  # bytes that mark the transaction to spoil, once
        self.cut_on_loss = False
        self.lost = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def to(self, url):
        return url.replace(f":{self._postgres.port}/", f":{self._listener.getsockname()[1]}/") + "&sslmode=disable"

    def cut(self):
        self.is_cut = True
        _end(*self._sockets)

    def mend(self):
        self.is_cut = False

    def close(self):
        self.cut()
        _end(self._listener)
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._postgres.port))
                self._sockets += [client, server]
                if self.is_cut:
                    _end(client, server)
                marked = threading.Event()
                for ends in ((client, server, self._spoils_request), (server, client, self._spoils_answer)):
                    threading.Thread(target=self._pump, args=(*ends, marked), daemon=True).start()

    def _spoils_request(self, data, marked):
        if self.lose_answer and self.lose_answer in data:
            self.lose_answer = None
            marked.set()
        if spoils := bool(self.lose_request and self.lose_request in data):
            self.lose_request = None
        return spoils

    def _spoils_answer(self, data, marked):
        return marked.is_set() and b"COMMIT" in data

    def _pump(self, source, sink, spoils, marked):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if spoils(data, marked):
                    self.lost += 1
                    if self.cut_on_loss:
                        self.cut()
                    break
                sink.sendall(data)
        _end(source, sink)


def _end(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
