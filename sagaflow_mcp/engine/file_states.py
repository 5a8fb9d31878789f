"""A wrapped file tool's states name files by hash. This gives back the lines that changed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.engine.snapshots import hash_of, pieces_of
from sagaflow_mcp.model import masking
from sagaflow_mcp.model.errors import SagaFlowError

FILES = "files"  # the `state_source` of such a tool
_FILE_BYTES_MAX = 256 * 1024
_FILES_MAX = 20


async def comparable(engine: Engine, old: Any, new: Any, arguments: Any) -> tuple[Any, Any]:
    """Two states, ready for a diff: the files that differ, with their masked text where both sides are known."""
    if not (_lists_files(old) and _lists_files(new)):
        return old, new
    changed, old, new = changed_paths(old, new), old["files"], new["files"]
    sides = [{path: files[path] for path in changed if files.get(path)} for files in (old, new)]
    if masking.MASK in _texts(arguments):  # the secret may be the very text that the files hold
        return sides[0], sides[1]
    with suppress(SagaFlowError):  # without the key there are still sizes and hashes
        await engine.unlock()
        written = {hash_of(engine, text.encode(errors="replace")): text for text in _texts(arguments)}
        for path in changed[:_FILES_MAX]:
            present = [side for side in sides if path in side]
            texts = [await _text(engine, side[path], written) for side in present]
            # A change that masking hides must still show, as a change of hash.
            if None not in texts and len(set(texts)) == len(texts):
                for side, text in zip(present, texts, strict=True):
                    side[path] = {"mode": side[path].get("mode"), "text": text}
    return sides[0], sides[1]


def changed_paths(old: Any, new: Any) -> list[str]:
    """Empty, unless both are states of files."""
    if not (_lists_files(old) and _lists_files(new)):
        return []
    return [path for path in {**old["files"], **new["files"]} if old["files"].get(path) != new["files"].get(path)]


def _lists_files(state: Any) -> bool:
    files = state.get("files") if isinstance(state, dict) and {"host", "folders", "paths"} <= state.keys() else None
    return isinstance(files, dict) and all(node is None or isinstance(node, dict) for node in files.values())


def _texts(arguments: Any) -> Iterator[str]:
    """Only what a step found is kept. What it wrote is often one of its arguments."""
    for value in arguments.values() if isinstance(arguments, dict) else ():
        if isinstance(value, str) and len(value) <= _FILE_BYTES_MAX:
            yield value


async def _text(engine: Engine, node: dict[str, Any], written: dict[str, str]) -> str | None:
    digest, size = node.get("hash"), node.get("size")
    if not (isinstance(digest, str) and type(size) is int and size <= _FILE_BYTES_MAX):
        return None
    if digest in written:
        return written[digest]
    pieces = await pieces_of(engine, digest)
    try:
        return None if pieces is None else masking.mask_text(b"".join(pieces).decode())
    except UnicodeDecodeError:
        return None
