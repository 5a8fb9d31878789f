"""What a server acts on, so that staging's approval never runs in production."""

import json
import re
from collections.abc import Mapping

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
    variables = canonical({name: vault.hash(name, value) for name, value in telling_variables(environment).items()})
    return Target(vault.hash(server, source, variables)[:12], server, source, variables, launch, now)


def differences(recorded: Target, here: Target) -> list[str]:
    """What differs, by name and never by value."""
    then, now = json.loads(recorded.variables_json), json.loads(here.variables_json)
    found = [f"it was {recorded.source}, and here it is {here.source}"] * (recorded.source != here.source)
    for name in sorted(then.keys() | now.keys()):
        if then.get(name) != now.get(name):
            how = "is missing here" if name not in now else "differs" if name in then else "is set only here"
            found.append(f"{name} {how}")
    return found


def only_lacks(recorded: Target, here: Target) -> bool:
    """Whether the two agree on everything that `here` has."""
    then, now = json.loads(recorded.variables_json), json.loads(here.variables_json)
    return bool(recorded.source == here.source and now.items() <= then.items())
