"""The manual covers the command line as it is."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from sagaflow_mcp.cli import build_app
from tests.cli.support import script

ROOT = Path(__file__).parents[2]


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(commands(get_command(build_app())))


def options(command):
    return [[*one.opts, *one.secondary_opts] for one in command.params if one.opts[0].startswith("-")]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_and_option_is_in_the_reference(name):
    reference = (ROOT / "docs" / "cli.md").read_text("utf-8")
    [row] = re.findall(rf"^\| `{name}[ `].*", reference, re.M)
    shared = reference.partition("## Shared options")[2].partition("\n## ")[0]
    words = set(re.findall(r"--[\w-]+", row + (shared if "filters" in row else "--journal")))
    assert [spellings for spellings in options(COMMANDS[name]) if not words.intersection(spellings)] == []


@pytest.mark.parametrize("page", ["SKILL.md", "docs/cli.md", "docs/approving.md", "docs/installing.md"])
def test_the_examples_use_real_commands_and_options(page):
    examples = re.findall(r"(?:^|`|\$ )sagaflow-mcp ([a-z-]+[^`#\n]*)", (ROOT / page).read_text("utf-8"), re.M)
    assert examples
    for example in (example for example in examples if not example.startswith("-")):
        [name] = [name for name in COMMANDS if f"{example} ".startswith(f"{name} ")]
        known = {spelling for spellings in options(COMMANDS[name]) for spelling in spellings}
        assert set(re.findall(r"--\w[\w-]*", example)) <= known, example


def test_no_flag_skips_a_question():
    spellings = {spelling for command in COMMANDS.values() for each in options(command) for spelling in each}
    assert not spellings & {"-y", "--yes", "--no-confirm", "--non-interactive"}


def test_the_skill_has_its_front_matter():
    assert re.match(
        r"---\nname: sagaflow-mcp\ndescription: [^\n]{1,1024}\n---\n", (ROOT / "SKILL.md").read_text("utf-8")
    )


def test_version_and_completion():
    assert re.fullmatch(r"sagaflow-mcp \d+\.\d+\.\d+\S*\n", script("--version").says(0).text)
    asking = {"_SAGAFLOW_MCP_COMPLETE": "complete_bash", "COMP_WORDS": "sagaflow-mcp app", "COMP_CWORD": "1"}
    assert script(env=asking).text.split() == ["approve"]
