"""A proxy in front of an S3 server that behaves as some real stores and networks do."""

from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from yarl import URL

from sparseloco.serving import bind, serve, url_of


class Quirks:
    def __init__(self):
        self.url = None
        self.conditional = "honoured"  # or "ignored", or "refused"
        self.fails = lambda request: False  # those requests get a 503
        self.failures = 0
        self.replies_to_lose = 0  # of PUTs that took effect


def _error(status, code):
    return web.Response(status=status, text=f"<Error><Code>{code}</Code><Message>quirk</Message></Error>")


@asynccontextmanager
async def quirky(upstream):
    """It always refuses the checksum headers that boto3 adds by default."""
    quirks = Quirks()

    async def relay(request):
        body, headers = await request.read(), request.headers.copy()
        if any("checksum" in name.lower() for name in headers):
            return _error(400, "InvalidArgument")
        if quirks.fails(request):
            quirks.failures += 1
            return _error(503, "SlowDown")
        if quirks.conditional == "refused" and "If-None-Match" in headers:
            return _error(501, "NotImplemented")
        if quirks.conditional == "ignored":
            headers.pop("If-None-Match", None)
        headers.pop("Expect", None)
        url = URL(upstream + request.raw_path, encoded=True)
        async with session.request(request.method, url, headers=headers, data=body or None) as reply:
            answer = await reply.read()
        if request.method == "PUT" and quirks.replies_to_lose:
            quirks.replies_to_lose -= 1
            request.transport.abort()
        return web.Response(status=reply.status, body=answer)

    with bind("127.0.0.1:0") as listener:
        quirks.url = url_of(listener)
        async with aiohttp.ClientSession() as session, serve([web.route("*", "/{path:.*}", relay)], listener):
            yield quirks
