"""What a function's own code names, reads and changes. It is told from bytecode, which a lambda has too."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

Path = tuple[Any, ...]  # a variable's name, then literal keys and attributes
_CHANGERS = frozenset(
    {"add", "append", "appendleft", "extend", "insert", "setdefault", "update", "sort", "reverse"}
    | {"clear", "discard", "pop", "popitem", "popleft", "remove", "difference_update"}
)
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_STORES_UNDER_A_KEY = ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY")  # `x[key] += 1` copies both first


class Uses(NamedTuple):
    reads: frozenset[Path]
    writes: frozenset[Path]

    def sees(self, path: Path) -> bool:
        return any(path[:length] in self.reads for length in range(1, len(path) + 1))

    def changes(self, path: Path) -> bool:
        """Whether it writes there, or to something inside or around that."""
        return any(path[: len(one)] == one[: len(path)] for one in self.writes)


def words_in(code: CodeType) -> Iterator[str]:
    """Its globals, captured variables and attributes, and the functions inside it with theirs."""
    yield from code.co_names + code.co_freevars
    for inner in _inner(code):
        yield from (inner.co_name, *words_in(inner))


@lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> Uses:
    reads, writes = set[Path](), set[Path]()
    steps = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for at, one in enumerate(steps):
        if one.opname == "STORE_DEREF":
            writes.add((one.argval,))
        elif names := _variables_loaded(code, one):
            if len(names) == 2 and steps[at + 1].opname in _STORES_UNDER_A_KEY:
                writes.add(names[:1])
                continue
            reads.update((name,) for name in names[:-1])
            path, is_write = _follow(names[-1:], steps, at + 1)
            (writes if is_write else reads).add(path)
    inner = [uses_in(one) for one in _inner(code)]
    return Uses(
        frozenset(reads.union(*(one.reads for one in inner))), frozenset(writes.union(*(one.writes for one in inner)))
    )


def _inner(code: CodeType) -> list[CodeType]:
    return [one for one in code.co_consts if isinstance(one, CodeType)]


def _variables_loaded(code: CodeType, one: dis.Instruction) -> Path:
    """One instruction may load two, and a closure's cell is loaded as if it were a variable."""
    if one.opname == "LOAD_DEREF":
        return (one.argval,)
    if "LOAD_FAST" not in one.opname:
        return ()
    names = one.argval if isinstance(one.argval, tuple) else (one.argval,)
    return () if names[-1] in code.co_cellvars + code.co_freevars else names[one.opname.startswith("STORE") :]


def _follow(path: Path, steps: Sequence[dis.Instruction], at: int) -> tuple[Path, bool]:
    """Where the instructions after a variable lead, and whether they write there."""
    while at + 1 < len(steps):
        one, after = steps[at], steps[at + 1]
        is_attribute = one.opname == "LOAD_ATTR"
        if one.opname == "STORE_ATTR" or (one.opname in _LITERALS and after.opname in _STORES_UNDER_A_KEY):
            return (*path, one.argval), True
        if one.opname == "COPY" and after.opname == "LOAD_ATTR":  # `x.count += 1`
            return (*path, after.argval), True
        if is_attribute and one.argval == "get" and after.opname in _LITERALS:
            return (*path, after.argval), False
        if is_attribute and one.argval in _CHANGERS:
            return path, True
        if not (is_attribute or (one.opname in _LITERALS and after.argrepr == "[]")):
            return path, one.opname.startswith("LOAD") and after.opname in _STORES_UNDER_A_KEY
        path, at = (*path, one.argval), at + (1 if is_attribute else 2)
    return path, False
