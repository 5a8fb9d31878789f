"""The journal's key, and what it does: keyed hashes, and values stored with their secrets encrypted."""

import base64
import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from sagaflow_mcp.journal import queries
from sagaflow_mcp.journal.journal import Journal
from sagaflow_mcp.journal.transaction import Transaction
from sagaflow_mcp.model import masking, stored
from sagaflow_mcp.model.errors import JournalError, SagaFlowError
from sagaflow_mcp.model.values import encode

KEY_VARIABLE = "SAGAFLOW_KEY"
KEY_CHECK = "key_check"
_KEY_CHARACTERS_MIN = 32


class Vault:
    def __init__(self, key: str) -> None:
        self._key = hashlib.blake2b(key.encode(), person=b"sagaflow seal").digest()
        self._hasher = hashlib.blake2b(key=self._key, person=b"sagaflow hash", digest_size=16)

    def hash(self, *parts: str) -> str:
        return self.hash_bytes("\0".join(parts).encode(errors="surrogatepass"))

    def hash_bytes(self, content: bytes) -> str:
        hasher = self._hasher.copy()
        hasher.update(content)
        return hasher.hexdigest()

    @cached_property
    def _cipher(self) -> AESSIV:
        # Deterministic, so that a large value holding a secret is still stored only once.
        return AESSIV(self._key)

    def seal(self, content: bytes) -> bytes:
        return self._cipher.encrypt(content, None)

    def unseal(self, sealed: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed, None)
        except InvalidTag:
            # Not a JournalError: that would be waited out, and this key is not coming back.
            message = "a secret in this record was encrypted under a key that is lost."
            raise SagaFlowError("invalid_arguments", message) from None

    def pack(self, value: Any, fields: Collection[str] = (), known: Collection[str] = (), inline: bool = False) -> str:
        """A JSON value as the text of a column. `fields` and `known` name further secrets."""
        text = encode(value)
        if fields or known or masking.may_hold_secret(text):
            value, taken = masking.find_and_mask(value, fields, known)
            if taken:
                sealed = base64.b64encode(self.seal(encode(taken).encode())).decode()
                text = stored.with_sealed(encode(value), sealed)
        return text if inline else self.fit(text, value)

    def fit(self, text: str, masked: Any) -> str:
        """Packed text as it is or, if it is large, as an excerpt that refers to a blob."""
        if len(text) <= stored.INLINE_CHARACTERS_MAX:
            return text
        body = text.encode()
        return stored.large(self.hash_bytes(body), body, masked)

    def unpack(self, text: str) -> Any:
        """The whole value, from text that is not a reference to a blob."""
        value, sealed = stored.excerpt(text), stored.sealed_of(text)
        if sealed is None:
            return value
        return masking.unmask(value, json.loads(self.unseal(base64.b64decode(sealed))))


async def whole_text(journal: Journal, text: str) -> str:
    """A column's text, with a reference to a blob replaced by what the blob holds."""
    blob_hash = stored.blob_of(text)
    if blob_hash is None:
        return text
    body = await journal.read(queries.blob(blob_hash))
    if body is None:  # as with a lost key, waiting will not bring it back
        raise SagaFlowError("invalid_arguments", f"the stored value {blob_hash} is missing from the journal.")
    return bytes(body).decode()


def find_key(path: Path | None, *, create: bool) -> str | None:
    """The key in SAGAFLOW_KEY, else the one in the file."""
    if path is None:
        return secrets.token_urlsafe(32)
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        if len(key) < _KEY_CHARACTERS_MIN:
            raise JournalError(f"{KEY_VARIABLE} must be at least {_KEY_CHARACTERS_MIN} random characters.")
        return key
    try:
        if create and not (path.exists() and path.stat().st_size):
            _create_key(path)
        return path.read_text(encoding="utf-8-sig", errors="replace").strip() if path.exists() else None
    except OSError as error:
        raise JournalError(f"the journal's key at {path} cannot be used: {error}.") from error


def _create_key(path: Path) -> None:
    """Whole or not at all, and on disk before the journal says that it has a key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(secrets.token_urlsafe(32).encode())
            file.flush()
            os.fsync(handle)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    with suppress(OSError):  # Windows cannot open a folder, and does not need to
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def unlock(tx: Transaction, path: Path | None, *, accept_new: bool = False) -> Vault:
    """The journal's vault. The transaction keeps two first users from making two keys."""
    expected = None if accept_new or path is None else tx.setting(KEY_CHECK)
    key = find_key(path, create=expected is None)
    if expected is None and key and len(key) < _KEY_CHARACTERS_MIN:
        raise JournalError(f"the key in {path} is under {_KEY_CHARACTERS_MIN} characters. Restore it, or delete it.")
    vault = Vault(key) if key else None
    if vault is None or expected not in (None, vault.hash(KEY_CHECK)):
        raise JournalError(
            f"the journal's key ({KEY_VARIABLE}, else {path}) is missing or is not the one it was written "
            "with, so repeats could not be recognised and nothing is written. A person must restore the key, "
            "or run `sagaflow-mcp accept-key` to go on with a new one."
        )
    if expected is None:
        tx.put_setting(KEY_CHECK, vault.hash(KEY_CHECK))
    return vault
