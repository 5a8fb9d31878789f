import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs" / "guarantees.md").read_text(encoding="utf-8")


def test_each_promise_names_tests_that_exist():
    promises = [section for section in PAGE.split("\n## ") if section[0].isdigit()]
    assert len(promises) == 6
    for promise in promises:
        named = re.findall(r"`(\S+)::(\S+)`", promise)
        assert named, promise
        for path, name in named:
            assert f"def {name}(" in (ROOT / path).read_text(encoding="utf-8"), f"{path} has no {name}"


def test_the_files_that_it_names_exist():
    paths = re.findall(r"\b(?:tools|tests)/[\w/]+\.py", PAGE)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
