"""What is to be wrapped: the command line and the policy file, put together."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sagaflow_mcp.proxy import naming
from sagaflow_mcp.proxy.policy import Policy, Rules, SetupError, UpstreamSpec, load


@dataclass(frozen=True)
class Setup:
    name: str
    policy: Policy
    upstreams: dict[str, UpstreamSpec]
    path: Path | None

    def key_of(self, upstream: str, key: str) -> str:
        """Where something about an upstream stands in the policy file."""
        table = f"upstreams.{upstream}." if self.policy.upstreams else ""
        return f"{self.path or 'The built-in recipe'}: {table}{key}"

    @property
    def source(self) -> str:
        return " + ".join(map(naming.describe, self.upstreams.values()))

    @property
    def environment(self) -> dict[str, str]:
        """What tells one target from another. It is recorded only as keyed hashes."""
        found = dict(os.environ)
        for name, spec in self.upstreams.items():
            found |= {f"{key} of {name}".replace(" ", "_"): value for key, value in spec.env.items()}
            found[f"UPSTREAM_CONFIG_{name}"] = json.dumps([naming.address(spec), spec.headers])
        return found


def prepare(
    command: Sequence[str] = (),
    *,
    url: str | None = None,
    headers: Sequence[str] = (),
    policy: Path | None = None,
    name: str | None = None,
) -> Setup:
    """Raises SetupError. Starts nothing."""
    path = Path(os.path.expanduser(policy)).resolve() if policy else None
    said = load(path, Policy) if path else Policy()
    if [bool(command), bool(url), bool(said.upstreams)].count(True) != 1:
        raise SetupError("Name what to wrap in one way: `-- COMMAND...`, --url, or --config with [upstreams.NAME].")
    if headers and not url:
        raise SetupError("--header goes with --url.")
    if path and said.upstreams:
        upstreams = {
            label: _filled_in(spec, path.parent, f"{path}: upstreams.{label}") for label, spec in said.upstreams.items()
        }
        derived = naming.server_name("+".join(upstreams), [str(path)])
    else:
        rules = {key: getattr(said, key) for key in Rules.model_fields}
        given = {key: expand(value, "--header") for key, value in map(_header, headers)}
        spec = UpstreamSpec(command=list(command), url=url, headers=given).model_copy(update=rules)
        upstreams = {naming.label(spec): spec}
        derived = naming.server_name(naming.label(spec), naming.address(spec))
    for spec in upstreams.values():
        if spec.url and not re.match(r"https?://[^/\s]", spec.url):
            raise SetupError("An upstream's URL must start with http:// or https://.")
    return Setup(name or said.name or derived, said, upstreams, path)


def prepare_one(**upstream: Any) -> Setup:
    """One upstream with no policy, from what a client's entry says: command, env and cwd, or url and headers."""
    spec = UpstreamSpec(**upstream)
    return Setup(
        naming.server_name(naming.label(spec), naming.address(spec)), Policy(), {naming.label(spec): spec}, None
    )


def expand(text: str, where: str) -> str:
    """Text with each ${NAME} replaced from the environment."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise SetupError(f"{where} needs the environment variable {match[1]}, which is not set.")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", value, text)


def _header(line: str) -> tuple[str, str]:
    name, colon, value = line.partition(":")
    if not colon:
        raise SetupError("Write a header as --header 'Authorization: Bearer ${TOKEN}'.")
    return name.strip(), value.strip()


def _filled_in(spec: UpstreamSpec, folder: Path, where: str) -> UpstreamSpec:
    """Clients start a server anywhere, so a file's upstreams start in that file's folder."""
    return spec.model_copy(
        update={
            "command": [expand(word, f"{where}.command") for word in spec.command],
            "cwd": str(folder / os.path.expanduser(expand(spec.cwd or ".", f"{where}.cwd"))),
            "url": spec.url and expand(spec.url, f"{where}.url"),
            "env": {key: expand(value, f"{where}.env.{key}") for key, value in spec.env.items()},
            "headers": {key: expand(value, f"{where}.headers.{key}") for key, value in spec.headers.items()},
        }
    )
