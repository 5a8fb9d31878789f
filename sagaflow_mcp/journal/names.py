"""The names that a journal knows, for telling a misspelt filter from one that matches nothing."""

from typing import Literal

from sagaflow_mcp.journal.queries import Query, column

Filter = Literal["server", "tool", "actor", "tenant"]


def known(kind: Filter) -> Query[list[str]]:
    idle_servers = " UNION SELECT server FROM saga_target" * (kind == "server")
    return Query(f"SELECT DISTINCT {kind} FROM saga_step{idle_servers}", (), column)
