"""The manual's code runs, its links lead somewhere, and its tables match the code."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sagaflow_mcp
from sagaflow_mcp.model.records import NEXT

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "SKILL.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNER = """import runpy, sagaflow_mcp
sagaflow_mcp.SagaFlow.run = lambda *args, **options: None
runpy.run_path("sample.py", run_name="__main__")"""


def text(page):
    return page.read_text(encoding="utf-8")


def samples():
    for page in PAGES:
        for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text(page), re.S | re.M), 1):
            yield pytest.param(code, id=f"{page.name}-{number}")


@pytest.mark.parametrize("code", list(samples()))
def test_sample_runs(code, tmp_path):
    (tmp_path / "sample.py").write_text(code, encoding="utf-8")
    done = subprocess.run([sys.executable, "-c", RUNNER], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", text(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in text(ROOT / "README.md")] == []


def test_reference_has_every_public_name():
    flow = sagaflow_mcp.SagaFlow
    names = [*sagaflow_mcp.__all__, *inspect.signature(flow).parameters, *(n for n in vars(flow) if n[0] != "_")]
    reference = text(ROOT / "docs" / "reference.md")
    assert [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b", reference)] == []


def test_architecture_shows_the_transitions():
    rows = [f"| `{status}` | {', '.join(f'`{to}`' for to in NEXT[status])} |" for status in NEXT if NEXT[status]]
    assert "\n".join(rows) in text(ROOT / "docs" / "architecture.md")
