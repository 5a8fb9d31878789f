"""What is wrong with a policy, now that its upstreams have said what tools they have."""

import json
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from sagaflow_mcp.proxy.policy import misspelling_of, nearest
from sagaflow_mcp.proxy.setup import Setup
from sagaflow_mcp.proxy.treatment import Rulebook, Treatment

# Clients allow 60 to 64 characters for a tool's name together with their own prefix.
_PREFIXED_NAME_MAX = 48


class Finding(NamedTuple):
    text: str
    fatal: bool  # otherwise the proxy starts, and the tool's calls wait for a person


def findings(setup: Setup, books: list[Rulebook]) -> list[Finding]:
    treatments = [treatment for book in books for treatment in book.treatments()]
    found = [Finding(text, True) for text in (*name_problems(treatments).values(), *_budget_problems(setup, books))]
    for book in books:
        found += [Finding(setup.key_of(book.upstream.name, text), misspelt) for text, misspelt in book.unmatched()]
        found += [Finding(setup.key_of(book.upstream.name, text), True) for text in _misspelt_secrets(book)]
    return found + [Finding(setup.key_of(one.upstream, text), False) for one in treatments for text in one.problems]


def name_problems(treatments: Iterable[Treatment]) -> dict[tuple[str, str], str]:
    """The tools that cannot be served under their name, by upstream and tool. The first to have a name keeps it."""
    problems, owners = {}, dict[str, Treatment]()
    for one in (treatment for treatment in treatments if treatment.kind != "hidden"):
        other, problem = owners.setdefault(one.name, one), None
        if other is not one:
            problem = f"{other.upstream} and {one.upstream} both have a tool {one.name}. Give one of them a prefix"
        elif one.name.startswith("saga_"):
            problem = f"{one.upstream} has a tool {one.name}, and saga_ starts sagaflow's own. Give it a prefix"
        elif len(one.name) > max(_PREFIXED_NAME_MAX, len(one.tool)):
            problem = f"{one.name} is over {_PREFIXED_NAME_MAX} characters, too long for clients. Shorten the prefix"
        if problem:
            problems[one.upstream, one.tool] = f'{problem} (prefix = "x_" under [upstreams.NAME]), or hide the tool.'
    return problems


def _misspelt_secrets(book: Rulebook) -> Iterator[str]:
    """A field of the result may be in no schema, so only a near miss of an argument counts."""
    for name, rule in book.upstream.spec.tools.items():
        if tool := book.upstream.tools.get(name):
            schemas = json.dumps([tool.input_schema, tool.output_schema])
            in_clear = [one for one in tool.input_schema.get("properties", ()) if one not in rule.secrets]
            for field in rule.secrets:
                if json.dumps(field) not in schemas and (close := misspelling_of(field, in_clear)):
                    said = f"tools.{name}.secrets: its schemas have no {field!r}. Did you mean {close!r}?"
                    yield f"{said} If not, list both."


def _budget_problems(setup: Setup, books: list[Rulebook]) -> Iterator[str]:
    """A budget that matches nothing would limit nothing, in silence."""
    tools = {b.upstream.spec.prefix + name: tool for b in books for name, tool in b.upstream.tools.items()}
    for number, budget in enumerate(setup.policy.budgets):
        where = f"{setup.path}: budgets[{number}]"
        matched = [tool for name, tool in tools.items() if fnmatchcase(name, budget.tools)]
        taken = {name for tool in matched for name in tool.input_schema.get("properties", ())}
        if not matched:
            yield f"{where}.tools: no tool matches {budget.tools!r}. {nearest(budget.tools, tools)}"
        elif budget.sum_of and (name := budget.sum_of.partition(".")[0]) not in taken:
            yield f"{where}.sum_of: none of its tools has an argument {name!r}. {nearest(name, taken)}"
