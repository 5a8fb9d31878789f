"""Each client's configuration files, and the servers in them."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import platformdirs

from sagaflow_mcp.cli.clients import Client
from sagaflow_mcp.cli.clients.documents import Document, JsonDocument, TomlDocument
from sagaflow_mcp.cli.common import user_path

_SECTIONS = {"vscode": "servers", "codex": "mcp_servers"}
_PROJECT_FILES = {
    "claude-code": ".mcp.json",
    "cursor": ".cursor/mcp.json",
    "vscode": ".vscode/mcp.json",
    "codex": ".codex/config.toml",
}
_PLACEHOLDER = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_BOM = "\ufeff"
_TRIES = 5


class ConfigError(Exception):
    """A client's file cannot be read or changed. It is as it was."""


@dataclass(frozen=True)
class Entry:
    """One server in a client's file."""

    keys: tuple[str, ...]
    settings: dict[str, Any]
    folder: Path  # where the client starts it, as far as can be told

    @property
    def name(self) -> str:
        return self.keys[-1]

    @property
    def command(self) -> list[str]:
        """Empty if it is not a local server."""
        program, args = self.settings.get("command"), self.settings.get("args", [])
        fits = program and isinstance(args, list) and all(isinstance(word, str) for word in [program, *args])
        return [str(program), *args] if fits else []

    def expand(self, text: str) -> str:
        """Fill in the placeholders that clients know, such as ${HOME}."""
        known = {**os.environ, "workspaceFolder": str(self.folder), "userHome": str(Path.home())}
        return _PLACEHOLDER.sub(lambda match: known.get(match[1], match[0] if match[2] is None else match[2]), text)

    @property
    def environment(self) -> dict[str, str]:
        given = self.settings.get("env")
        return {name: self.expand(str(value)) for name, value in given.items()} if isinstance(given, dict) else {}

    @property
    def cwd(self) -> Path:
        return self.folder / self.expand(str(self.settings.get("cwd", "")))


class ConfigFile:
    def __init__(self, client: str, path: Path, *, of_project: bool = False) -> None:
        self.client, self.path = client, user_path(str(path)).absolute()
        self.of_project = of_project  # it may have come with a repository, so its commands are not yet trusted
        self.section = _SECTIONS.get(client, "mcpServers")
        self.backup: Path | None = None

    def _content(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _parse(self, text: str) -> Document:
        return (TomlDocument if self.client == "codex" else JsonDocument)(text.removeprefix(_BOM))

    def _read(self) -> tuple[str, Document]:
        try:
            text = self._content().decode()
            return text, self._parse(text)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{self.path} is not UTF-8 at line {line}. Save it as UTF-8.") from error
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"{self.path} cannot be read: {error}. It was left untouched.") from error

    def entries(self) -> list[Entry]:
        return list(self._entries(self._read()[1].data))

    def _entries(self, data: Any) -> Iterator[Entry]:
        places: list[tuple[tuple[str, ...], Any, Path]] = [((), data, Path.cwd())]
        if self.client == "claude-code" and isinstance(data, dict) and isinstance(data.get("projects"), dict):
            places += [(("projects", folder), one, Path(folder)) for folder, one in data["projects"].items()]
        for keys, holder, folder in places:
            servers = holder.get(self.section, {}) if isinstance(holder, dict) else None
            if not isinstance(servers, dict):
                raise ConfigError(f"{self.path} must be an object, with `{self.section}` an object of servers by name.")
            for name, settings in servers.items():
                if isinstance(settings, dict):
                    yield Entry((*keys, self.section, name), settings, folder)

    def change(self, keys: tuple[str, ...], shown: Entry | None, edit: Callable[[Document], None]) -> None:
        """Edit one server, if it is still as shown. The file is read afresh, since its client writes to it too."""
        for _ in range(_TRIES):
            text, document = self._read()
            if next((entry for entry in self._entries(document.data) if entry.keys == keys), None) != shown:
                raise ConfigError(f"{keys[-1]} changed in {self.path} meanwhile, and was left alone. Try again.")
            others = _apart_from(document.data, keys)
            try:
                edit(document)
                if _apart_from(self._parse(document.text).data, keys) != others:
                    raise ValueError(f"editing {keys[-1]} would change other settings")
                if self._replace(text.encode(), (_BOM * text.startswith(_BOM) + document.text).encode()):
                    return
            except (OSError, ValueError) as error:
                raise ConfigError(f"{self.path} cannot be written: {error}. It was left untouched.") from error
        raise ConfigError(f"{self.path} keeps changing, and was left alone. Close {self.client} and try again.")

    def _replace(self, old: bytes, new: bytes) -> bool:
        """False, with nothing changed, if the file no longer holds `old`."""
        real = self.path.resolve()  # a link into someone's dotfiles stays a link
        real.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as discard:

            def beside(prefix: str, suffix: str, content: bytes) -> Path:
                handle, name = tempfile.mkstemp(suffix, prefix, real.parent)
                discard.callback(Path(name).unlink, missing_ok=True)
                with open(handle, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(handle)
                return Path(name)

            draft, backup = beside(real.name, ".tmp", new), self.backup
            if real.exists():
                shutil.copymode(real, draft)
                backup = backup or beside(f"{real.name}.{datetime.now():%Y%m%d-%H%M%S}-", ".bak", old)
            if self._content() != old:
                return False
            os.replace(draft, real)
            discard.pop_all()
        self.backup = backup
        return True


def _apart_from(data: Any, keys: tuple[str, ...]) -> str:
    """Everything in a file but one server, in a form that can be compared."""
    around = []
    for key in keys:
        around.append({name: value for name, value in data.items() if name != key})
        data = data.get(key, {})
    return json.dumps(around, sort_keys=True, default=str)


def user_file(client: str) -> ConfigFile:
    home, settings = Path.home(), platformdirs.user_config_path(roaming=True)
    paths = {
        "claude-code": Path(os.environ.get("CLAUDE_CONFIG_DIR") or home) / ".claude.json",
        "claude-desktop": settings / "Claude" / "claude_desktop_config.json",
        "cursor": home / ".cursor" / "mcp.json",
        "vscode": settings / "Code" / "User" / "mcp.json",
        "codex": Path(os.environ.get("CODEX_HOME") or home / ".codex") / "config.toml",
    }
    return ConfigFile(client, paths[client])


def project_file(client: str) -> ConfigFile | None:
    return ConfigFile(client, Path(_PROJECT_FILES[client]), of_project=True) if client in _PROJECT_FILES else None


def existing_files(client: str) -> list[ConfigFile]:
    by_path = {file.path: file for file in (project_file(client), user_file(client)) if file and file.path.exists()}
    return list(by_path.values())


def configured_variables() -> Iterator[tuple[str, str]]:
    """The variables that clients give their servers."""
    for client in Client:
        for file in existing_files(client):
            with suppress(ConfigError):
                for entry in file.entries():
                    yield from entry.environment.items()
