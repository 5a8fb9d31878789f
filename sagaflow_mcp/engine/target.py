"""What a server acts on, so that staging's approval never runs in production."""

import json
import os
import re
from collections.abc import Mapping

lazy import psutil

from sagaflow_mcp.engine.vault import Vault
from sagaflow_mcp.model.records import Target
from sagaflow_mcp.model.values import canonical

_TELLING = re.compile(
    r"(?:URL|URI|HOST|HOSTNAME|DSN|PATH|DIR|DIRECTORY|FOLDER|FILE|KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|ENDPOINT"
    r"|ADDR|ADDRESS|DATABASE|BUCKET|REGION|CONFIG|SERVER)S?(?:_|\d|$)"
    r"|(?:^|_)(?:DB|PORT|PGPORT|ROOT|ACCOUNT|PROFILE|PROJECT|ENV|ENVIRONMENT|STAGE|BASE|CONNECTION)(?:_|$)"
)
# These differ between a client and a terminal that reach the very same things.
_AMBIENT = re.compile(
    r"(?:PATH|MANPATH|INFOPATH|FPATH|CDPATH|CLASSPATH|GOPATH|HOST|HOSTNAME|TMPDIR|WINDIR|HOMEPATH|PSMODULEPATH"
    r"|HISTFILE|HISTFILESIZE|ENV|BASH_ENV|ZDOTDIR|NODE_PATH|LOGONSERVER|LIBRARY_PATH|CPATH)$"
    r"|(?:SAGAFLOW|CLAUDE|ANTHROPIC|MCP|VSCODE|CURSOR|CODEX|ELECTRON|XDG|SSH|GPG|DBUS|GNOME|KDE|GTK|GIO|QT|XPC"
    r"|TERM|ITERM|KITTY|ALACRITTY|WEZTERM|GHOSTTY|TMUX|WT|WSL|STARSHIP|DIRENV|HOMEBREW|VIRTUAL_ENV|CONDA|MAMBA"
    r"|PYTHON|PYENV|PYTEST|COV|PIP_|UV_|NPM_|NVM_|COREPACK|LD_|DYLD_|PKG_CONFIG|SSL_CERT|PROGRAM|COMMONPROGRAM|__)"
)
# Marks a variable that the server set itself, as from a .env file: whoever starts it need not have it.
_OWN = "own:"


def telling_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables named like an address, a location or a credential."""
    return {
        name: value
        for name, value in environment.items()
        if _TELLING.search(name.upper()) and not _AMBIENT.match(name.upper())
    }


def describe(
    vault: Vault, server: str, source: str, environment: Mapping[str, str], launch: str | None, now: float
) -> Target:
    telling = telling_variables(environment)
    hashes = {name: vault.hash(name, value) for name, value in telling.items()}
    given = _environment_at_start() if launch and telling else telling
    marked = {name: _OWN * (given.get(name) != telling[name]) + hashes[name] for name in hashes}
    return Target(vault.hash(server, source, canonical(hashes))[:12], server, source, canonical(marked), launch, now)


def _environment_at_start() -> Mapping[str, str]:
    try:
        return psutil.Process().environ()
    except psutil.Error, OSError:
        return os.environ


def _hashes(row: Target) -> dict[str, str]:
    return {name: hashed.removeprefix(_OWN) for name, hashed in json.loads(row.variables_json).items()}


def inherited(row: Target) -> dict[str, str]:
    """The hashes of the variables that a server was started with, as against those that it set itself."""
    return {name: hashed for name, hashed in json.loads(row.variables_json).items() if not hashed.startswith(_OWN)}


def expected(vault: Vault, recorded: Target, environment: Mapping[str, str]) -> Target:
    """What a server should come up as in another environment, if it sets its own variables as it did."""
    own = {name: hashed for name, hashed in _hashes(recorded).items() if name not in inherited(recorded)}
    given = _hashes(describe(vault, recorded.server, recorded.source, environment, None, 0))
    return recorded._replace(id="", variables_json=canonical(given | own))


def differences(recorded: Target, here: Target) -> list[str]:
    """What differs, by name and never by value."""
    then, now = _hashes(recorded), _hashes(here)
    found = [f"it was {recorded.source}, and here it is {here.source}"] * (recorded.source != here.source)
    for name in sorted(then.keys() | now.keys()):
        if then.get(name) != now.get(name):
            how = "is missing here" if name not in now else "differs" if name in then else "is set only here"
            found.append(f"{name} {how}")
    return found


def only_lacks(recorded: Target, here: Target) -> bool:
    """Whether the two agree on everything that `here` has."""
    return recorded.source == here.source and _hashes(here).items() <= _hashes(recorded).items()
