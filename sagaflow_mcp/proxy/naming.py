"""What an upstream's command or URL says of it: what to call it, what it acts on, and whether it runs here."""

import hashlib
import json
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from sagaflow_mcp.model import masking
from sagaflow_mcp.proxy.policy import SetupError, UpstreamSpec

_PACKAGE = re.compile(r"[@\w./\\-]*(mcp|server)[@\w./\\-]*", re.IGNORECASE)
_RANDOM_LOOKING = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{12}")
_FILLER = re.compile(r"^(mcp[-_])?(server[-_])?|([-_]mcp)?([-_]server)?(@[^@]*|\.py|\.[mc]?js|\.exe|\.cmd)?$")
_RELATIVE_PATH = re.compile(r"\.\.?[/\\].*|\w[\w./\\ -]*\.(db|sqlite3?|duckdb|jsonl?)")
# What these start runs somewhere else, and goes on there when they end.
_BRIDGE = re.compile(
    r"(docker|docker-compose|podman|nerdctl|kubectl|ssh|wsl|mcp-remote|mcp-proxy|supergateway)([.@=].*)?", re.IGNORECASE
)


def is_local(spec: UpstreamSpec) -> bool:
    """Whether all that it does is done on this machine, and over when its process is."""
    if not spec.command or spec.local is not None:
        return bool(spec.command and spec.local)
    # A served folder is no program, and one word may be a shell's whole command.
    words = [word for word in spec.command if not _is_folder(word, spec)]
    parts = [part for word in words for part in re.split(r"[\s;&|\"']+", word)]
    return not any(_BRIDGE.fullmatch(Path(part).name) for part in parts)


def _is_folder(word: str, spec: UpstreamSpec) -> bool:
    """A bare `docker` is the program, even beside a folder of that name."""
    return bool(os.path.dirname(word)) and os.path.isdir(_from_cwd(os.path.expanduser(word), spec))


def _from_cwd(word: str, spec: UpstreamSpec) -> str:
    return os.path.abspath(os.path.join(spec.cwd or "", word))


def _as_path(word: str, spec: UpstreamSpec) -> str | None:
    """A store that the server has yet to make must count too, or its second start would be another server's."""
    path = _from_cwd(word, spec)
    known = Path(*Path(word).parts[:2]) if os.path.isabs(word) else path
    return path if word and (_RELATIVE_PATH.fullmatch(word) or os.path.exists(known)) else None


def address(spec: UpstreamSpec) -> list[str]:
    """The same for `.` and for that folder's full name, and different for `.` in another folder."""
    if spec.url:
        return [spec.url]
    program, *words = spec.command
    found = [_from_cwd(program, spec) if os.path.dirname(program) else program]
    for word in words:
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        found.append(flag + equals + (_as_path(value, spec) or value))
    return found


def _is_package(word: str) -> bool:
    """Some tokens start with `mcp_` too."""
    return bool(_PACKAGE.fullmatch(word)) and not _RANDOM_LOOKING.search(Path(word).name)


def describe(spec: UpstreamSpec) -> str:
    """The command or URL, without the parts that could be credentials."""
    if spec.url:
        try:
            parts = urlsplit(spec.url)
        except ValueError:  # its message may quote a password
            raise SetupError("An upstream's URL has a host that cannot be read. Check its brackets.") from None
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    program, *words = masking.mask(spec.command)[0]
    shown = [_as_path(w, spec) or (w if re.fullmatch(r"--?[a-z-]+", w) or _is_package(w) else "…") for w in words]
    return " ".join([program, *shown])


def label(spec: UpstreamSpec) -> str:
    """A short name for people: its host, package, script or program."""
    if spec.url:
        return describe(spec).partition("://")[2]
    words: list[str] = masking.mask(spec.command)[0]
    names = [Path(word).name for word in words]
    scripts = [name for name in names[1:] if name.endswith(".py")]
    parts = [part for word in words if _is_package(word) for part in reversed(Path(word).parts)]
    likely = [*filter(_is_package, names), *scripts, *filter(_is_package, parts), names[0]]
    return _FILLER.sub("", likely[0]) or "server"


def server_name(label: str, address: list[str]) -> str:
    digest = hashlib.sha256(json.dumps(address).encode()).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9.+]+', '-', label)[:40]}-{digest}"
