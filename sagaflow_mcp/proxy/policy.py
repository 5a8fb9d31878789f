"""What a policy file may say."""

import difflib
import re
import typing
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from jmespath.exceptions import JMESPathError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from sagaflow_mcp.model.settings import DAY, HOUR, MINUTE, Limits
from sagaflow_mcp.proxy import expressions
from sagaflow_mcp.server import toml_files

_UNITS = {"s": 1.0, "m": MINUTE, "h": HOUR, "d": DAY}
LITERALS = "A number or a flag goes in backticks, as `50000` or `true`, and text in single quotes."


class SetupError(Exception):
    """Nothing can start. The message names the cause."""


def nearest(word: str, valid: Iterable[str]) -> str:
    """A sentence to follow the report of a misspelling."""
    options = sorted(valid)
    if close := difflib.get_close_matches(word.lower(), options, 1, 0.5):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(options[:30]) or 'nothing'}."


def misspelling_of(word: str, valid: Iterable[str]) -> str | None:
    """The name that it is too close to for anything else to have been meant."""
    return next(iter(difflib.get_close_matches(word.lower(), valid, 1, 0.85)), None)


def _checked(names: tuple[str, ...], template: Any) -> Any:
    for text in expressions.texts_in(template):
        try:
            read = expressions.references(text)
        except JMESPathError as error:
            said = re.sub(r",? for expression$", "", str(error).splitlines()[0].rstrip(": "))
            raise ValueError(f"{text!r} is not a JMESPath expression: {said}. {LITERALS}") from None
        for name, *_ in read:
            if name not in names:
                raise ValueError(
                    f"{text!r} reads {name!r}, which is not available here. {nearest(name, names)} "
                    f"Fixed text goes in single quotes: \"'{name}'\"."
                )
        for name in expressions.functions_called(text):
            if name not in expressions.FUNCTIONS:
                raise ValueError(f"there is no function {name}(). {nearest(name, expressions.FUNCTIONS)}")
    return template


def _over(*names: str) -> AfterValidator:
    return AfterValidator(partial(_checked, names))


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", value):
        return float(match[1]) * _UNITS[match[2]]
    raise ValueError(f'{value!r} is not a duration. Write a number of seconds, or "30s", "10m", "2h", "7d".')


OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
OverArguments = Annotated[str, _over("args")]
Names = Annotated[list[str], OneOrMore]


class Table(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _spelling(cls, data: Any) -> Any:
        for key, value in data.items() if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {key!r}. {nearest(key, cls.model_fields)}")
            kind = cls.model_fields[key].annotation
            choices = [c for one in (kind, *typing.get_args(kind)) if _is_literal(one) for c in typing.get_args(one)]
            if choices and value not in choices:
                raise ValueError(f"{key} cannot be {value!r}. {nearest(str(value), choices)}")
        return data


def _is_literal(kind: Any) -> bool:
    return typing.get_origin(kind) is Literal


class Call(Table):
    tool: str
    args: dict[str, Any] = {}


class Reading(Call):
    args: Annotated[dict[str, Any], _over("args")] = {}
    select: Annotated[str, _over("args", "result")] = "result"
    unordered: bool = False


class Condition(Reading):
    otherwise: str = "a condition of its undo is not met"


class UndoCall(Call):
    args: Annotated[dict[str, Any], _over("args", "result", "before")] = {}
    when: Annotated[str, _over("args", "result", "before")] | None = None


class Rule(Table):
    kind: Literal["read", "step", "irreversible"] | None = None
    hidden: bool = False
    read_when: OverArguments | None = None
    approve: Annotated[Any, _over("args")] = None
    undo: Annotated[list[UndoCall], OneOrMore] = []
    undo_needs: Annotated[list[Condition], OneOrMore] = []
    state: Annotated[list[Reading], OneOrMore] = []
    happened: Annotated[str, _over("args", "before", "now")] | None = None
    resource: OverArguments | None = None
    key: OverArguments | None = None
    refusals: Names = []
    secrets: Names = []
    idempotent: bool = False
    undo_retry_safe: bool = False
    timeout: Seconds | None = None
    paths: Names = []
    content: str | None = None
    makes_folder: str | None = None
    moves: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None

    @field_validator("approve")
    @classmethod
    def _flag_or_expression(cls, value: Any) -> Any:
        if not isinstance(value, bool | str):
            raise ValueError("it must be true, false or an expression in quotes.")
        return value

    @property
    def path_arguments(self) -> list[str]:
        return [*self.paths, *filter(None, [self.makes_folder]), *(self.moves or ())]

    def under(self, other: Rule) -> Rule:
        """This rule, with whatever the other says laid over it."""
        return self.model_copy(update={name: getattr(other, name) for name in other.model_fields_set})


class Probe(Table):
    tool: str
    argument: str = "path"


class Files(Table):
    folders: Names = []
    folders_from: Reading | None = None
    probe: Probe | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.folders) == bool(self.folders_from):
            raise ValueError("give either folders or folders_from.")
        return self


class Rules(Table):
    """What a policy says of one upstream, and all that a recipe says."""

    recipe: Literal["auto", "none", "filesystem", "memory", "git"] = "auto"
    local: bool | None = None
    one_write_at_a_time: bool | None = None
    files: Files | None = None
    tools: dict[str, Rule] = {}


class Recipe(Rules):
    server_names: Names


class UpstreamSpec(Rules):
    command: list[str] = []
    cwd: str | None = None
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{0,24}$")] = ""
    start_timeout: Seconds = 120.0

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('give either command = ["program", "argument"] or url.')
        return self


class BudgetSpec(Table):
    limit: Annotated[float, Field(ge=0)]
    period: Seconds
    tools: str = "*"
    sum_of: str | None = None


class WebhookSpec(Table):
    url: str
    secret: Names


class Policy(Rules):
    name: str | None = None
    on_failure: Literal["undo", "keep"] | None = None
    upstreams: dict[str, UpstreamSpec] = {}
    budgets: list[BudgetSpec] = []
    limits: dict[str, Seconds] = {}
    webhook: WebhookSpec | None = None

    @field_validator("limits", mode="wrap")
    @classmethod
    def _known_limits(cls, limits: Any, validate: ValidatorFunctionWrapHandler) -> dict[str, float]:
        kinds = typing.get_type_hints(Limits)
        for name, value in limits.items() if isinstance(limits, dict) else ():
            if name not in kinds:
                raise ValueError(f"there is no limit {name!r}. {nearest(name, kinds)}")
            # "256m" would be read as minutes.
            if kinds[name] is int and not (isinstance(value, int | float) and value % 1 == 0):
                raise ValueError(f"{name} must be a whole number, with no quotes and no unit.")
        return {name: kinds[name](value) for name, value in validate(limits).items()}

    @model_validator(mode="after")
    def _rules_have_an_upstream(self) -> Self:
        if self.upstreams and (astray := sorted(self.model_fields_set & Rules.model_fields.keys())):
            first = next(iter(self.upstreams))
            raise ValueError(f"with [upstreams], {astray[0]} belongs to one of them: upstreams.{first}.{astray[0]}")
        return self


def load[T: Table](path: Path, model: type[T]) -> T:
    return toml_files.load(path, model, SetupError)
