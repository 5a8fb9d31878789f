"""What a credential looks like: by the name that it is given, or by its place in a text.

A masked text is also what an approver reads, so nothing is taken for a credential that could be a
command, a host or a piece of code. No pattern goes back over what it has passed.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

Span = tuple[int, int]

_ENDINGS = (
    r"pass[_ -]?(?:word|wd|phrase|code)s?|secrets?|token|credentials?|authorization|cookies?|cvv|cvc"
    r"|(?:api|access|private|secret|signing|encryption|license|auth|master|session)[_ -]?keys?"
    r"|(?:api|access|refresh|auth)[_ -]?tokens|card[_ -]?number"
)
_NAME = re.compile(
    rf"(?:{_ENDINGS}|(?:^|[_ .-])(?:pass|pwd|pin|otp|jwt|auth|bearer|ssn))(?:[_ -]?(?:\d+|value|hash|header))?$"
    r"|(?:^|[_ .-])(?:password|secret)[_ .-]"
)
# These say which credential is meant, or whose, and are not one.
_LABEL = re.compile(
    r"(?:^|[_ .-])(?:(?:user)?names?|user|login|e?mail|host|port|region|arn|path|file|type|kind|scheme|method|scopes?"
    r"|length|count|policy|version|description|expires|expiry|at|(?:page|next|continuation|sync)[_ -]?token)$"
)
# Keys that Stripe, Anthropic, OpenAI, GitHub, Slack and GitLab issue say so by how they start.
# Each choice starts with a plain character, which lets `re` skip ahead.
_ISSUERS = r"sk_(?:live|test)_|rk_(?:live|test)_|sk-(?:ant|proj)-|gh[pousr]_|github_pat_|xox[abprs]-|glpat-"
_HINTS = re.compile(
    rf"pass|secret|token|credential|auth|cookie|cv[vc]|key|card|pwd|pin|otp|jwt|bearer|ssn|://|{_ISSUERS}"
)
_CAMEL_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_NAME_CHARACTERS = 64

# After a port, `?` or `#` ends the host: what follows a later `@` is not where the URL leads.
# An apostrophe may close a quotation, so it counts only among characters that cannot make a command.
_URL_PASSWORD = re.compile(r"""://[^\s/:@"'?#\\]*+:(?!\d*+[?#\\])((?:[^\s/"'@]*+@|[\w.~%!*+='-]*+@)++)""")
_ASSIGNMENT = re.compile(
    rf"""(?=[-acelmprst])(?:--(?:[a-z]{{1,20}}-){{0,3}}(?:{_ENDINGS})[ ](?!-)"""
    rf"""|(?:{_ENDINGS}|pwd(?!=/)|(?-i:(?<=_)PASS))(?:["']?[ ]?=(?![=>])[ ]?|["'][ ]?:[ ]?|(?P<prose>:[ ]?)))"""
    r"""(?:"(?P<double>(?:[^"\\\n]|\\.)++)"|'(?P<single>[^'\n]++)'"""
    r"""|(?P<scheme>(?:bearer|basic|token)[ ])?(?P<bare>[^\s"'`&,;|<>(){}\[\]]++)(?P<called>[(\[{])?)""",
    re.IGNORECASE,
)
_ISSUED = re.compile(rf"(?<![A-Za-z0-9])(?:{_ISSUERS})[A-Za-z0-9_-]{{10,}}+")
_BASE64, _BREAK = "[A-Za-z0-9+/=]", r"(?:\s|\\[rn])++"
_PRIVATE_KEY = re.compile(rf"PRIVATE KEY-----{_BREAK}((?:{_BASE64}{{40,}}+{_BREAK})++(?:{_BASE64}++{_BREAK})?)-----END")
_NO_VALUE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$|(?i:none|null|true|false)|\*+")
_QUOTED_WORDS_CHARACTERS_MAX = 128


@lru_cache(maxsize=4096)
def _classify(name: str) -> tuple[bool, bool]:
    words = _CAMEL_HUMP.sub("_", name).lower()
    label = _LABEL.search(words) is not None
    return not label and bool(_NAME.search(words) or _NAME.search(name.lower())), label


def is_credential_name(name: str) -> bool:
    return _classify(name[-_NAME_CHARACTERS:])[0]


def is_label(name: str) -> bool:
    return _classify(name[-_NAME_CHARACTERS:])[1]


def may_hold_secret(text: str) -> bool:
    """A quick test that lets most values skip the search."""
    return _HINTS.search(text.lower()) is not None


def url_passwords(text: str) -> Iterator[Span]:
    if "://" in text:
        yield from ((match.start(1), match.end(1) - 1) for match in _URL_PASSWORD.finditer(text) if match[1] != "@")


def issued(text: str) -> Iterator[Span]:
    if "_" in text or "-" in text:
        yield from (match.span() for match in _ISSUED.finditer(text))
        yield from (match.span(1) for match in _PRIVATE_KEY.finditer(text))


def assigned(text: str) -> Iterator[Span]:
    """The values in `password=…`, `"token": "…"`, `--api-key …` and the like."""
    if not ("=" in text or ":" in text or "--" in text) or not may_hold_secret(text):
        return
    for match in _ASSIGNMENT.finditer(text):
        group = "bare" if match["bare"] else "double" if match["double"] else "single"
        value = match[group]
        if group != "bare":
            plain = _could_run(value)
        elif match["prose"] and not match["scheme"]:  # as in "Your password: please change it"
            plain = len(value) < 6 or value.rstrip(".!?").isalpha() or bool(match["called"])
        else:
            plain = bool(match["called"])
        if not plain and not _NO_VALUE.fullmatch(value):
            yield match.span(group)


def _could_run(quoted: str) -> bool:
    """Whether what stands between two quotes may be commands, as in `echo 'token='; rm -r x; echo ''`."""
    if "$(" in quoted or "${" in quoted or quoted.count("`") > 1 or quoted[0] in " ;|&":
        return True
    words = quoted.split(None, 2)
    if len(words) == 1 or (len(words) == 2 and words[0].lower() in ("bearer", "basic")):
        return False
    return len(quoted) > _QUOTED_WORDS_CHARACTERS_MAX or any(sign in quoted for sign in ";|&<>")
