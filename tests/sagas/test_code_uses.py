"""Bytecode differs in each Python, and what is told from it must not."""

import pytest

from sagaflow_mcp.engine.code_uses import uses_in


@pytest.mark.parametrize("header", ["def inner(key):", "def inner(key, x=x):"])
@pytest.mark.parametrize(
    ("line", "read", "written"),
    [
        ("print(x)", ("x",), None),
        ("print(x, key)", ("x",), None),
        ("print(x[key])", ("x",), None),
        ("print(x['to'].who[0])", ("x", "to", "who", 0), None),
        ("print(x.get('who'))", ("x", "who"), None),
        ("print([key + x.who for _ in key])", ("x", "who"), None),
        ("print(key + x.who for _ in key)", ("x", "who"), None),
        ("x.lines.append(key)", None, ("x", "lines")),
        ("x.who = key", None, ("x", "who")),
        ("x.count += 1", None, ("x", "count")),
        ("x['who'] = key", None, ("x", "who")),
        ("x['count'] += 1", None, ("x", "count")),
        ("x[key] = 1", None, ("x",)),
        ("x[key] = key", None, ("x",)),
        ("del x[key]", None, ("x",)),
    ],
)
def test_what_a_line_reads_and_writes(header, line, read, written):
    made = {}
    exec(f"def outer(x):\n {header}\n  {line}\n return inner", made)
    found = [[path for path in paths if path[0] == "x"] for paths in uses_in(made["outer"](None).__code__)]
    assert found == [[read] if read else [], [written] if written else []]
