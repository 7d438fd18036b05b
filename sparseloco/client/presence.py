"""A standing poll that tells the coordinator that this node is alive, and hears the news."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from sparseloco.client.connection import Connection
from sparseloco.protocol.messages import News, Poll


class Presence:
    def __init__(self, connection: Connection) -> None:
        self.news = News(head=0, work=None)
        self.applied: int | None = None  # the last record in this node's weights
        self._connection = connection
        self._changed = asyncio.Condition()

    async def keep(self) -> NoReturn:
        while True:
            news = await self._poll(wait=True)
            async with self._changed:
                self.news = news
                self._changed.notify_all()

    async def report(self) -> None:
        """Send `applied` now, without waiting for the standing poll to come round."""
        await self._poll(wait=False)

    async def until(self, holds: Callable[[News], bool]) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: holds(self.news))

    async def _poll(self, wait: bool) -> News:
        attempt = self.news.work.attempt if self.news.work else None
        poll = Poll(applied=self.applied, head=self.news.head, attempt=attempt, wait=wait)
        return await self._connection.call(poll, News)
