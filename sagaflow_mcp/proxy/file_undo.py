"""`state` and `undo` for a tool that changes files. The bytes are kept in the journal, sealed."""

import asyncio
import os
import socket
import stat
from contextlib import suppress
from functools import partial
from itertools import chain, takewhile
from typing import Any

from sagaflow_mcp.engine import snapshots
from sagaflow_mcp.engine.action import Arguments
from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.current import current_step
from sagaflow_mcp.model.errors import CannotUndo, Refused
from sagaflow_mcp.proxy import trees
from sagaflow_mcp.proxy.folders import Folders, is_within, named_paths, parents, respelled
from sagaflow_mcp.proxy.policy import Rule

State = dict[str, Any]
# Below this, reading a file costs less than handing the work to a thread.
_SMALL_BYTES = 256 * 1024
_CHANGED = "its files changed as the undo began, so nothing was touched"


class FileUndo:
    def __init__(self, engine: Engine, folders: Folders, rule: Rule) -> None:
        self._engine, self._folders, self._rule = engine, folders, rule
        self._host, self._hash = socket.gethostname(), partial(snapshots.hash_of, engine)

    def _resolve(self, arguments: dict[str, Any], served: list[str]) -> list[str]:
        return [self._folders.resolve(path, served) for path in named_paths(arguments, self._rule.path_arguments)]

    async def before(self, arguments: Arguments) -> State:
        served = await self._folders.served()
        if served and not any(map(os.path.isdir, served)):
            raise CannotUndo("the folders that the upstream serves are not on this machine")
        paths = self._resolve(arguments.values, served)
        single = filter(None, [self._rule.makes_folder, *(self._rule.moves or ())])
        if not paths or not all(isinstance(arguments.values.get(name), str) for name in single):
            raise CannotUndo("the call does not name the files that it changes")
        for path in paths:
            await self._folders.prove_shared(path)
        homes = sorted({home for path in paths if (home := self._folders.home_of(path))})
        place: State = {"host": self._host, "folders": homes, "client_roots": self._folders.from_client, "paths": paths}
        # Some servers act on a link and others on its target, so both are kept.
        if links := self._folders.links(named_paths(arguments.values, self._rule.path_arguments), served):
            place["through"] = links
        try:
            reader = await self._read(place, None)
            for path, node in reader.tree.items():
                if node is not None and node.get("hash") in reader.contents:
                    trees.check_owner(path, node)
        except OSError as error:
            raise CannotUndo(f"{error.filename} cannot be read: {error.strerror}") from None
        await self._folders.guard([path for _, seen in reader.linked.values() for path in seen], with_contents=False)
        arguments.snapshots = reader.contents
        return {**place, "files": reader.tree}

    async def now(self, arguments: Arguments, before: State) -> State:
        """The same paths as `before`, wherever the arguments would lead by now."""
        reader = await self._read_again(before)
        arguments.snapshots = reader.contents  # an approved call keeps them when it starts
        return {**before, "files": reader.tree}

    def as_written(self, arguments: dict[str, Any], now: State) -> State:
        """What a call with `content` left: anything else in the file was saved by someone before the answer came."""
        path, content = now["paths"][0], arguments.get(self._rule.content or "")
        node = now["files"].get(path)
        if len(now["paths"]) != 1 or not isinstance(content, str) or node is None or node["kind"] != "file":
            return now
        with suppress(UnicodeEncodeError):  # servers differ in what they write then
            meant = content.encode()
            if not self._holds(node, meant):
                return {**now, "files": {**now["files"], path: {**node, "size": len(meant), "hash": self._hash(meant)}}}
        return now

    def _holds(self, node: dict[str, Any], content: bytes) -> bool:
        spellings = {content, content.replace(b"\n", os.linesep.encode())}
        return any(len(one) == node.get("size") and self._hash(one) == node.get("hash") for one in spellings)

    async def _read_again(self, before: State) -> trees.Reader:
        if before["host"] != self._host:
            raise Refused(f"its files are on {before['host']}")
        # The command line undoes with no client, and so without the roots under which the step ran.
        if self._folders.from_client or not before["client_roots"]:
            await self._folders.served()
            own = (path for path, node in before["files"].items() if node != trees.SOME_FOLDER)
            if not all(map(self._folders.home_of, own)):
                raise Refused("its files are outside the folders that the upstream serves now")
        for folder in {os.path.dirname(path) for path in before["files"]}:
            if os.path.realpath(folder) != folder:
                raise Refused(f"{folder} has been replaced by a link")
        return await self._read(before, before["files"])

    async def _read(self, place: State, earlier: trees.Tree | None) -> trees.Reader:
        if all(map(_is_small, place["paths"])):
            return self._read_now(place, earlier)
        return await asyncio.to_thread(self._read_now, place, earlier)

    def _read_now(self, place: State, earlier: trees.Tree | None) -> trees.Reader:
        rule, paths = self._rule, place["paths"]
        reader = trees.Reader(self._hash, self._engine.limits.snapshot_bytes)
        # The rule lists paths, then the folder, then the two ends of a move.
        kept, moved = (paths[:-2], paths[-2:]) if rule.moves else (paths, [])
        kept, made = (kept[:-1], kept[-1:]) if rule.makes_folder else (kept, [])
        for path in dict.fromkeys([*kept, *place.get("through", ())]):
            reader.whole(path)
        if moved:  # a move is undone by moving back, so only what it would overwrite is kept
            reader.whole(moved[0], keep=False)
            reader.whole(moved[1], keep=earlier is None or earlier.get(moved[1]) is not None)
        for path in paths:
            for folder in takewhile(lambda one: one not in place["folders"], chain([path], parents(path))):
                if folder != path or path in made:
                    reader.outline(folder)
        if earlier is None:
            reader.find_links(self._folders.homes)
        for path, node in (earlier or {}).items():
            if node is not None and "links" in node and path not in reader.tree:
                reader.whole(path)
            elif node is None and reader.tree.get(path) == trees.SOME_FOLDER:
                for name in os.listdir(path):  # whatever has been put in a folder that the step made
                    if (inside := os.path.join(path, name)) not in reader.tree:
                        reader.whole(inside)
        reader.note_links()
        return reader

    async def outgoing(self, arguments: Arguments, before: State) -> dict[str, Any]:
        """The arguments to send, which must lead to the very files that were kept."""
        folders, values, served = self._folders, arguments.values, await self._folders.served()
        if (folders.from_client or current_step().approved) and self._resolve(values, served) != before["paths"]:
            raise Refused("its paths no longer lead where they did")
        # Servers differ in where a relative path starts, and the client's roots can change at any moment.
        pinned = dict(arguments.data)
        if folders.takes_full_paths:
            for name, paths in folders.in_full(values, self._rule.path_arguments, served).items():
                pinned[name] = list(map(respelled, paths)) if isinstance(values[name], list) else respelled(paths[0])
        return pinned

    def happened(self, arguments: dict[str, Any], before: State, now: State) -> bool:
        """Whether the files are exactly as the call would have left them."""
        rule, paths, files = self._rule, before["paths"], now["files"]
        if rule.moves and len(paths) == 2:
            return files[paths[0]] is None and _under(files, paths[1]) == _under(before["files"], paths[0])
        if rule.makes_folder and len(paths) == 1:
            return bool(files == dict.fromkeys(before["files"], trees.SOME_FOLDER))
        if rule.content and len(paths) == 1 and isinstance(content := arguments.get(rule.content), str):
            written, was = files[paths[0]] or {}, before["files"][paths[0]]
            same_mode = was is None or was.get("mode") == written.get("mode")
            return same_mode and self._holds(written, content.encode(errors="replace"))
        return False

    async def undo(self, _result: Any) -> None:
        step, engine = current_step(), self._engine
        wanted: trees.Tree = step.before["files"]
        reader = await self._read_again(step.before)
        if not await self._may_overwrite(reader.tree):
            raise Refused(_CHANGED)
        now, move = reader.tree, None
        if self._rule.moves:
            source, destination = step.before["paths"][-2:]
            if _under(now, source) != _under(wanted, source):
                if now[source] is not None or _under(now, destination) != _under(wanted, source):
                    raise Refused(
                        f"{destination} has changed, or {source} is taken, so not even --force moves it. "
                        f"Move it back by hand, then run: sagaflow-mcp resolve {step.id} --applied"
                    )
                move = (destination, source)
                now = {path: node for path, node in now.items() if not is_within(path, destination)}
                now |= {path: node for path, node in wanted.items() if is_within(path, source)}
        contents = {}
        for path, node in wanted.items():
            if node is not None and node["kind"] == "file" and node != now.get(path):
                if (pieces := await snapshots.pieces_of(engine, node["hash"])) is None:
                    raise Refused(f"the snapshot of {path} is no longer in the journal")
                contents[node["hash"]] = pieces
        if reader.contents:
            await engine.journal.write(lambda tx: snapshots.keep(tx, engine, reader.contents, step.id))

        def put_back() -> None:
            # The journal may have kept it waiting, and a person may have saved a file meanwhile.
            if self._read_now(step.before, wanted).tree != reader.tree:
                raise Refused(_CHANGED)
            if move is not None:
                os.rename(*move)
                trees.sync_folders(list(move))
            trees.restore(wanted, now, contents)

        await asyncio.to_thread(put_back)

    async def _may_overwrite(self, files: trees.Tree) -> bool:
        """The engine looked for a later edit, but before it recorded the undo's intent."""
        engine = self._engine
        step = await engine.step(current_step().id)
        if step.state_after is not None and (await engine.value(step.state_after))["files"] == files:
            return True
        return (await engine.run(step.detail["undo"]["run_id"])).detail.get("force", False)


def _under(tree: trees.Tree, top: str) -> trees.Tree:
    return {path[len(top) :]: node for path, node in tree.items() if is_within(path, top)}


def _is_small(path: str) -> bool:
    with suppress(OSError):
        found = os.lstat(path)
        return stat.S_ISREG(found.st_mode) and found.st_size < _SMALL_BYTES and found.st_nlink == 1
    return True
