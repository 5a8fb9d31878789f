"""The folders that an upstream serves, and where a path in a call leads, as the upstream would resolve it."""

import asyncio
import os
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any
from urllib.parse import urlsplit
lazy from urllib.request import url2pathname

import anyio

from sagaflow_mcp.model.errors import CannotUndo, Refused
from sagaflow_mcp.proxy import readings
from sagaflow_mcp.proxy.policy import Files
from sagaflow_mcp.proxy.transports import environment_of
from sagaflow_mcp.proxy.upstream import Upstream

_ROOTS_SECONDS = 3.0
_OWN = "sagaflow's own journal, key, policy or tokens"


def is_within(path: str, folder: str) -> bool:
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def named_paths(arguments: dict[str, Any], names: Iterable[str]) -> list[str]:
    values = [arguments.get(name) for name in names]
    return [one for value in values for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]


class Folders:
    def __init__(self, upstream: Upstream, files: Files, protected: Iterable[str]) -> None:
        self._upstream, self._files = upstream, files
        self._protected = [_folded(os.path.realpath(path)) for path in protected]
        environment = environment_of(upstream.spec)
        self._home = environment.get("USERPROFILE" if os.name == "nt" else "HOME") or os.path.expanduser("~")
        self._cwd = upstream.spec.cwd or os.getcwd()
        self._take([self.absolute(folder, []) for folder in files.folders])
        self._read_at: tuple[int, Any] | None = None
        self._shared: set[tuple[int, str]] = set()

    def _take(self, served: list[str]) -> None:
        self._served = served
        self.homes = sorted(set(map(os.path.realpath, served)), key=len)  # with links followed

    @property
    def from_client(self) -> bool:
        return bool(self._upstream.roots) and self._files.folders_from is not None

    @property
    def takes_full_paths(self) -> bool:
        """An upstream that passes the probe does, and so does one that follows the client's roots."""
        return self._files.probe is not None or self.from_client

    async def served(self) -> list[str]:
        upstream, source = self._upstream, self._files.folders_from
        if source is not None and self._read_at != (now := (upstream.starts, upstream.roots)):
            roots = {os.path.realpath(path) for path in _root_paths(upstream) if os.path.isdir(path)}
            served = await readings.read(upstream, source, {})
            with anyio.move_on_after(_ROOTS_SECONDS):  # it takes up new roots in its own time
                while roots and set(served) != roots:
                    await asyncio.sleep(0.02)
                    served = await readings.read(upstream, source, {})
            self._take(served)
            self._read_at = now
        return self._served

    def home_of(self, real: str) -> str | None:
        """The outermost served folder that holds a resolved path."""
        return next((home for home in self.homes if is_within(real, home)), None)

    def absolute(self, path: str, served: list[str]) -> str:
        """With `~` and a relative start filled in, and links not yet followed."""
        if path == "~" or path.startswith("~/"):
            path = self._home + path[1:]
        if os.path.isabs(path):
            return os.path.normpath(os.sep + path.lstrip(os.sep) if os.name != "nt" else path)
        candidates = [os.path.normpath(os.path.join(folder, path)) for folder in served or [self._cwd]]
        return next((one for one in candidates if any(is_within(one, folder) for folder in served)), candidates[0])

    def in_full(self, arguments: dict[str, Any], names: Iterable[str], served: list[str]) -> dict[str, list[str]]:
        """The absolute paths in each of these arguments that holds any."""
        found = {name: named_paths(arguments, [name]) for name in names}
        return {name: [self.absolute(path, served) for path in paths] for name, paths in found.items() if paths}

    def resolve(self, path: str, served: list[str]) -> str:
        """The file that a write would really change. Raises Refused if it is not the upstream's to change."""
        absolute = self.absolute(path, served)
        if "\0" not in path and any(is_within(absolute, folder) for folder in served):
            real = _real(absolute)
            if self.home_of(real):
                return real
        raise Refused(f"{path} is outside the folders that {self._upstream.name} serves: {', '.join(served)}")

    def links(self, paths: list[str], served: list[str]) -> list[str]:
        """Those of the paths that are themselves links."""
        named = [os.path.split(self.absolute(path, served)) for path in paths]
        links = [os.path.join(_real(folder), name) for folder, name in named if os.path.islink(f"{folder}/{name}")]
        return [link for link in links if self.home_of(link)]

    async def guard(self, paths: list[str], *, with_contents: bool) -> None:
        """Refuse a call that reaches a protected file or, `with_contents`, a folder that holds one."""
        if not self._upstream.spec.command:
            return
        served = await self.served()
        for path in paths:
            if "\0" in path:
                raise Refused("a path cannot hold a NUL character")
            reached = [_real(self.absolute(path, served))]
            # Some servers start a relative path at their working folder.
            if not os.path.isabs(path) and self.home_of(nearby := _real(self.absolute(path, []))):
                reached.append(nearby)
            for real, own in product(map(_folded, reached), self._protected):
                if real.startswith(own) and real[len(own) : len(own) + 1] in ("", ".", "-", os.sep):
                    raise Refused(f"{path} is part of {_OWN}")
                if with_contents and is_within(own, real):
                    raise Refused(f"{path} holds {_OWN}")

    async def prove_shared(self, path: str) -> None:
        """Raises CannotUndo unless the upstream can see a file that is made here, near `path`."""
        probe, upstream = self._files.probe, self._upstream
        home = self.home_of(path)
        if probe is None or home is None or (upstream.starts, home) in self._shared:
            return
        near = [folder for folder in parents(path) if is_within(folder, home)] or [home]
        for folder in near:
            with suppress(OSError), tempfile.NamedTemporaryFile(prefix=".sagaflow-probe-", dir=folder) as file:
                if (await upstream.call(probe.tool, {probe.argument: file.name})).is_error:
                    break
                self._shared.add((upstream.starts, home))
                return
        raise CannotUndo(f"{upstream.name} does not seem to share this machine's {home}")


def parents(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def _root_paths(upstream: Upstream) -> list[str]:
    if not upstream.roots:
        return []
    return [url2pathname(urlsplit(str(root.uri)).path) for root in upstream.roots]


def _folded(path: str) -> str:
    """Many disks ignore case and Unicode form."""
    return unicodedata.normalize("NFC", os.path.normcase(path)).casefold()


def _real(absolute: str) -> str:
    """With links followed, and spelled as on disk."""
    real = os.path.realpath(absolute)
    if (found := respelled(real)) != real:
        real = os.path.realpath(found)
    return _as_on_disk(real) if sys.platform == "darwin" and os.path.lexists(real) else real


def respelled(path: str) -> str:
    """A name that is missing stands for one that differs only in Unicode form."""
    parent, name = os.path.split(path)
    if path.isascii() or parent == path or os.path.lexists(path):
        return path
    parent = respelled(parent)
    if not name.isascii() and not os.path.lexists(os.path.join(parent, name)):
        with suppress(OSError):
            wanted = unicodedata.normalize("NFC", name)
            name = next((one for one in os.listdir(parent) if unicodedata.normalize("NFC", one) == wanted), name)
    return os.path.join(parent, name)


def _as_on_disk(path: str) -> str:
    """macOS finds a file under any case, and restoring it under that spelling would rename it."""
    folder, name = os.path.split(path)
    with suppress(OSError):
        if name not in (names := os.listdir(folder)):
            return os.path.join(folder, next((one for one in names if _folded(one) == _folded(name)), name))
    return path
