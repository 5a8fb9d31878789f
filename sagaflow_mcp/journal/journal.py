"""The journal as the engine uses it: its writer, with reads and search beside it."""

import asyncio

from sagaflow_mcp.journal.listing import words_wanted
from sagaflow_mcp.journal.queries import Query
from sagaflow_mcp.journal.scanning import scan
from sagaflow_mcp.journal.writer import Writer
from sagaflow_mcp.model.errors import JournalError
from sagaflow_mcp.model.records import Step
from sagaflow_mcp.model.search import Search

_INDEX_WAIT_SECONDS = 5.0


class Journal(Writer):
    async def read[T](self, query: Query[T]) -> T:
        try:
            return query.build(await self.driver.fetch(query.sql, query.params))
        except Exception as error:
            if fault := self.driver.fault(error):
                raise fault from error
            raise

    async def index(self, seconds: float | None = None) -> None:
        """Bring the search index up to date, a batch at a time so that other writes get through."""
        if await self.read(self.driver.index.is_behind()):
            while await asyncio.wait_for(self.write(self.driver.index.catch_up, sync=False), seconds):
                pass

    async def search(self, search: Search) -> list[Step]:
        if words_wanted(search):
            try:
                await self.index(_INDEX_WAIT_SECONDS)
            except JournalError, TimeoutError:  # a journal that cannot be written can still be searched
                return await scan(self.read, search)
        return await self.read(self.driver.index.find(search))
