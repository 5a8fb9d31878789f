"""A starting policy, and the report of how a policy treats each tool."""

import json
import re
import textwrap
from collections.abc import Iterator

from mcp.types import Tool

from sagaflow_mcp.model.display import visible
from sagaflow_mcp.proxy.treatment import Rulebook, Treatment

_HEADER = """\
# A starting policy. It changes nothing until you edit it: a tool with no undo waits for a person.
# Text in undo, state, approve, key and resource is JMESPath over args, result and before.
# Check it with `sagaflow-mcp policy check`, and use it with `sagaflow-mcp wrap --config FILE`."""
_MAKES = re.compile(r"create|add|insert|new|open|book")
_REMOVES = ("delete", "remove", "cancel", "close")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)


def _field(root: str, name: str) -> str:
    return json.dumps(f"{root}.{name if name.isascii() and name.isidentifier() else json.dumps(name)}")


def draft(book: Rulebook) -> str:
    """An upstream's words are made visible, so that they cannot end a comment or drive a terminal."""
    return "\n\n".join([_HEADER, *("\n".join(map(visible, _draft_tool(book, one))) for one in book.treatments())])


def _draft_tool(book: Rulebook, treatment: Treatment) -> Iterator[str]:
    tool = book.upstream.tools[treatment.tool]
    if tool.description:
        yield f"# {textwrap.shorten(tool.description, 110)}"
    yield f"# Arguments: {', '.join(tool.input_schema.get('properties', ())) or 'none'}"
    yield f"# Now: {summary(treatment)}: {treatment.why}"
    yield f"[tools.{_key(tool.name)}]"
    if treatment.kind == "irreversible":
        yield f"# undo = {_likely_undo(tool, book.upstream.tools)}"
        yield '# refusals = ["Not found"]  # how its errors start when nothing has changed'
        yield "# approve = false  # run it without asking, even with no undo"
        yield '# kind = "read"  # if it changes nothing'
    elif treatment.kind == "step":
        yield "# approve = true"
    yield "# hidden = true"


def _likely_undo(tool: Tool, tools: dict[str, Tool]) -> str:
    names = (_MAKES.sub(verb, tool.name, 1) for verb in _REMOVES)
    opposite = next((tools[name] for name in names if name != tool.name and name in tools), None)
    if opposite is None:
        return '{ tool = "TOOL", args = { id = "result.id" } }'
    own = tool.input_schema.get("properties", {})
    required = opposite.input_schema.get("required", ())
    args = ", ".join(f"{_key(name)} = {_field('args' if name in own else 'result', name)}" for name in required)
    return f"{{ tool = {json.dumps(opposite.name)}, args = {{ {args} }} }}"


def summary(treatment: Treatment) -> str:
    if treatment.kind in ("read", "hidden"):
        return treatment.kind
    what = "undoable" if treatment.kind == "step" else "irreversible"
    sometimes = isinstance(treatment.rule.approve, str) or treatment.rule.undo_needs
    return f"{what}, {'held' if treatment.held else 'sometimes held' if sometimes else 'runs at once'}"


def table(books: list[Rulebook]) -> str:
    lines = []
    for book in books:
        rows = [(one.name, summary(one), one.why) for one in book.treatments()]
        name_width, summary_width = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
        lines.append(f"{book.upstream.name} (recipe: {book.recipe_name})")
        lines += [f"  {name:{name_width}}  {how:{summary_width}}  {why}" for name, how, why in rows]
    return "\n".join(map(visible, lines))
