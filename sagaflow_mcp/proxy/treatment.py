"""How each of an upstream's tools is treated, by its recipe and the policy."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Literal

from mcp.types import Tool

from sagaflow_mcp.proxy import fitting
from sagaflow_mcp.proxy.policy import Recipe, Rule, load, misspelling_of, nearest
from sagaflow_mcp.proxy.upstream import Upstream

Kind = Literal["read", "step", "irreversible", "hidden"]


@dataclass(frozen=True)
class Treatment:
    upstream: str
    tool: str
    name: str  # as clients see it
    kind: Kind
    held: bool  # every call waits for a person
    why: str
    rule: Rule = field(repr=False)
    problems: tuple[str, ...] = ()  # each starts with its key in the policy


@cache
def recipes() -> dict[str, Recipe]:
    return {path.stem: load(path, Recipe) for path in Path(__file__).with_name("recipes").glob("*.toml")}


def is_glob(pattern: str) -> bool:
    return not {"*", "?", "["}.isdisjoint(pattern)


class Rulebook:
    """The rules for one upstream. It is made once the upstream has said who it is."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream, spec = upstream, upstream.spec
        known = (name for name, recipe in recipes().items() if upstream.info.name in recipe.server_names)
        self.recipe_name = next(known, "none") if spec.recipe == "auto" else spec.recipe
        self.recipe = recipes().get(self.recipe_name) or Recipe(server_names=[])
        self.files = spec.files or self.recipe.files
        alone = spec.one_write_at_a_time
        self.one_write_at_a_time = bool(self.recipe.one_write_at_a_time if alone is None else alone)
        self._first_tools = set(upstream.tools)

    def treatments(self) -> list[Treatment]:
        return [self._treat(tool) for tool in self.upstream.tools.values()]

    def unmatched(self) -> Iterator[tuple[str, bool]]:
        """The policy's rules that match no tool: what to say, and whether it looks like a misspelling."""
        tools, rules = self.upstream.tools, self.upstream.spec.tools
        for pattern in rules:
            if not any(fnmatchcase(name, pattern) for name in tools):
                said = f"tools.{pattern}: {self.upstream.name} has no such tool. {nearest(pattern, tools)}"
                yield said, misspelling_of(pattern, tools.keys() - rules.keys()) is not None

    def _rule(self, name: str) -> Rule:
        rules = self.upstream.spec.tools
        rule = self.recipe.tools.get(name) or Rule()
        for pattern, other in rules.items():
            if is_glob(pattern) and fnmatchcase(name, pattern):
                rule = rule.under(other)
        return rule.under(rules[name]) if name in rules else rule

    def _treat(self, tool: Tool) -> Treatment:
        upstream, rule = self.upstream, self._rule(tool.name)
        own = upstream.spec.tools.get(tool.name)

        def treated(kind: Kind, why: str, rule: Rule = rule, problems: tuple[str, ...] = ()) -> Treatment:
            asks = rule.approve is True or (kind == "irreversible" and rule.approve is None)
            held = asks and kind in ("step", "irreversible")
            name = upstream.spec.prefix + tool.name
            return Treatment(upstream.name, tool.name, name, kind, held, why, rule, problems)

        if rule.hidden:
            return treated("hidden", "the policy hides it")
        untrusted = Rule(secrets=rule.secrets)
        if tool.name not in self._first_tools and own is None and tool.name not in self.recipe.tools:
            return treated("irreversible", "it appeared after the start, and no rule names it", untrusted)
        says_read = tool.annotations is not None and tool.annotations.read_only_hint is True
        restores = bool(rule.undo or rule.path_arguments)
        kind = rule.kind or ("read" if says_read and not rule.undo else "step" if restores else "irreversible")
        if kind == "read" and own is not None and own.approve:
            kind = "irreversible"
        misfits = fitting.misfits(tool, rule, kind, upstream.tools, self.files)
        if problems := tuple(f"tools.{tool.name}.{one}" for one in misfits):
            return treated("irreversible", "its rule does not fit the upstream's schemas", untrusted, problems)
        source = "the policy" if rule != self.recipe.tools.get(tool.name) else f"the {self.recipe_name} recipe"
        if kind == "read":
            return treated(kind, f"{source} says so" if rule.kind else "it has readOnlyHint")
        if kind == "irreversible":
            return treated(
                kind, f"{source} says so" if rule.kind or rule.approve is not None else "it has no undo rule"
            )
        if rule.undo:
            return treated(kind, f"undone by {', '.join(call.tool for call in rule.undo)} ({source})")
        if not upstream.local:
            remote = rule.model_copy(update={"approve": None, "idempotent": False})
            return treated("irreversible", "its files are not on this machine", remote)
        return treated(kind, f"its files are kept and restored ({source})")
