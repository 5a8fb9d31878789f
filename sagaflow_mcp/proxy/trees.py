"""Describing files as they are on disk, and making them so again. Links are never followed."""

import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from sagaflow_mcp.model.errors import CannotUndo

# A path's kind, and its mode, owner, hash, size, target or other hard links. None where there is nothing.
Node = dict[str, Any] | None
Tree = dict[str, Node]
SOME_FOLDER = {"kind": "folder"}
_ENTRIES_MAX = 50_000
_LINK_SEARCH_MAX = 500_000


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError, NotADirectoryError:
        return None


class Reader:
    """One reading of some paths, within a limit on their size."""

    def __init__(self, hash_of: Callable[[bytes], str], max_bytes: int) -> None:
        self.tree: Tree = {}
        self.contents: dict[str, bytes] = {}
        self.linked: dict[tuple[int, int], tuple[int, list[str]]] = {}  # by inode: its count of names, and those seen
        self._hash_of, self._max_bytes, self._bytes = hash_of, max_bytes, 0

    def outline(self, path: str) -> None:
        """Only whether there is a folder."""
        found = _lstat(path)
        self.tree.setdefault(path, found and (SOME_FOLDER if stat.S_ISDIR(found.st_mode) else {"kind": "other"}))

    def whole(self, top: str, *, keep: bool = True) -> None:
        paths = [top]
        for path in paths:
            node = self.tree[path] = self._node(path, keep)
            if node is not None and node["kind"] == "folder":
                paths += [os.path.join(path, name) for name in os.listdir(path)]
            if len(paths) > _ENTRIES_MAX:
                raise CannotUndo(f"{top} holds more than {_ENTRIES_MAX:,} files")

    def _node(self, path: str, keep: bool) -> Node:
        if (found := _lstat(path)) is None:
            return None
        if stat.S_ISLNK(found.st_mode):
            return {"kind": "link", "target": os.readlink(path)}
        access = {"mode": f"{stat.S_IMODE(found.st_mode):o}", "owner": [found.st_uid, found.st_gid]}
        if stat.S_ISDIR(found.st_mode):
            return {"kind": "folder", **access}
        if not stat.S_ISREG(found.st_mode):
            raise CannotUndo(f"{path} is not a file, a folder or a link")
        self._bytes += found.st_size
        if self._bytes > self._max_bytes:
            raise CannotUndo(f"{path} passes the limit of {self._max_bytes:,} bytes for a snapshot")
        with open(path, "rb") as file:
            content = file.read()
        digest = self._hash_of(content)
        if keep:
            self.contents[digest] = content
            if found.st_nlink > 1:
                self.linked.setdefault((found.st_dev, found.st_ino), (found.st_nlink, []))[1].append(path)
        return {"kind": "file", "size": len(content), "hash": digest, **access}

    def find_links(self, folders: list[str]) -> None:
        """Read the other names of hard-linked files too. Replacing a file parts it from them."""
        missing = {inode for inode, (count, seen) in self.linked.items() if len(seen) < count}
        for number, entry in enumerate(_files_in(folders) if missing else ()):
            with suppress(FileNotFoundError):
                found = os.lstat(entry)
                if (inode := (found.st_dev, found.st_ino)) in missing and entry not in self.tree:
                    self.whole(entry)
                    if len(self.linked[inode][1]) == self.linked[inode][0]:
                        missing.remove(inode)
            if not missing or number > _LINK_SEARCH_MAX:
                break
        if missing:
            raise CannotUndo(f"{self.linked[missing.pop()][1][0]} has a hard link that is not in the served folders")

    def note_links(self) -> None:
        for _, seen in self.linked.values():
            for path in seen:
                if others := sorted(set(seen) - {path}):
                    self.tree[path] = {**(self.tree[path] or {}), "links": others}


def _files_in(folders: list[str]) -> Iterator[str]:
    for folder in folders:
        for parent, _, names in os.walk(folder):
            yield from (os.path.join(parent, name) for name in names)


def check_owner(path: str, node: Node) -> None:
    """Raises CannotUndo if a new file could not be given this one's owner."""
    if sys.platform != "win32" and node is not None and node["kind"] == "file" and os.geteuid() != 0:
        user, group = node["owner"]
        if user != os.geteuid() or group not in (os.getegid(), *os.getgroups(), os.stat(os.path.dirname(path)).st_gid):
            raise CannotUndo(f"{path} has an owner that could not be restored")


def restore(wanted: Tree, now: Tree, contents: Mapping[str, list[bytes]]) -> None:
    """Turn `now` into `wanted`. Each file is replaced in one move, and is on disk before this returns."""
    changed = sorted(path for path in wanted.keys() | now.keys() if wanted.get(path) != now.get(path))
    for path in reversed(changed):
        node, found = wanted.get(path), now.get(path)
        if found is not None and (node is None or (node["kind"] == "folder") != (found["kind"] == "folder")):
            (os.rmdir if found["kind"] == "folder" else os.unlink)(path)
    # A name that still has the right bytes is left alone, and the file's other names are linked to it.
    right = {path for path, node in wanted.items() if node and _unlinked(node) == _unlinked(now.get(path))}
    anchors: dict[frozenset[str], str] = {}
    for path in sorted(changed, key=lambda path: (path not in right, path)):
        if (node := wanted.get(path)) is None:
            continue
        if node["kind"] == "folder":
            os.makedirs(path, exist_ok=True)
            continue
        anchor = anchors.setdefault(frozenset([path, *node.get("links", ())]), path)
        if anchor != path:
            if not (os.path.lexists(path) and os.path.samestat(os.lstat(anchor), os.lstat(path))):
                _replace(path, partial(os.link, anchor))
        elif path not in right or "links" not in node:
            _replace(path, partial(_create, node, contents))
    for path in reversed(changed):
        if (node := wanted.get(path)) and node["kind"] == "folder" and "mode" in node:
            _set_access(path, node)
    sync_folders(changed)


def _unlinked(node: Node) -> Node:
    return node and {key: value for key, value in node.items() if key != "links"}


def _replace(path: str, make: Callable[[str], None]) -> None:
    spare = os.path.join(os.path.dirname(path), f".sagaflow-{secrets.token_hex(8)}")
    try:
        make(spare)
        os.replace(spare, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(spare)


def _create(node: dict[str, Any], contents: Mapping[str, list[bytes]], path: str) -> None:
    if node["kind"] == "link":
        os.symlink(node["target"], path)
        return
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(contents[node["hash"]])
        file.flush()
        _set_access(path, node)
        os.fsync(file.fileno())


def _set_access(path: str, node: dict[str, Any]) -> None:
    found = os.lstat(path)
    if sys.platform != "win32" and [found.st_uid, found.st_gid] != node["owner"]:
        os.chown(path, *node["owner"])
    os.chmod(path, int(node["mode"], 8))


def sync_folders(paths: list[str]) -> None:
    for folder in {os.path.dirname(path) for path in paths}:
        with suppress(OSError):  # it is gone itself, or this is Windows
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
