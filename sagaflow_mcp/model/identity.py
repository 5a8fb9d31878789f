"""Who a token says is calling."""

from typing import Literal, NamedTuple

Role = Literal["agent", "approver"]


class Identity(NamedTuple):
    tenant: str | None  # None for the person at this machine, who sees every tenant
    actor: str
    role: Role
