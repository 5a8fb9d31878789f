"""A file's bytes in the journal: sealed, and in pieces, so that a large file is never copied whole."""

from sagaflow_mcp.engine.core import Engine
from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.transaction import Transaction

_PREFIX = "file-"
PIECE_BYTES = 1024 * 1024


def hash_of(engine: Engine, content: bytes) -> str:
    return _PREFIX + engine.vault.hash_bytes(content)


def _name(digest: str, number: int) -> str:
    return f"{digest}/{number}" if number else digest


def keep(tx: Transaction, engine: Engine, contents: dict[str, bytes], step_id: str) -> None:
    """The last piece is short, even if that makes it empty, so a lost piece is never taken for the file's end."""
    for digest, content in contents.items():
        for number, start in enumerate(range(0, len(content) + 1, PIECE_BYTES)):
            tx.add_blob(_name(digest, number), engine.vault.seal(content[start : start + PIECE_BYTES]), step_id)


async def pieces_of(engine: Engine, digest: str) -> list[bytes] | None:
    """All that the journal keeps under a file's hash, or None. It never gives out another kind of value."""
    if not digest.startswith(_PREFIX) or "/" in digest:
        return None
    pieces: list[bytes] = []
    while (sealed := await engine.journal.read(queries.blob(_name(digest, len(pieces))))) is not None:
        pieces.append(engine.vault.unseal(bytes(sealed)))
        if len(pieces[-1]) != PIECE_BYTES:
            return pieces
    return None
