"""What both daemons need to serve HTTP: an address, a socket, and the monitoring routes."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from yarl import URL

from sparseloco.errors import InputError


def bind(address: str) -> socket.socket:
    """A socket bound to HOST:PORT. It refuses connections until it is served."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
        raise InputError(f"cannot listen on {address!r}: it is not HOST:PORT, such as 127.0.0.1:8700")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
        family, kind, _, _, where = min(found, key=lambda entry: entry[0])  # IPv4 where a name has both
        listener = socket.socket(family, kind)
        try:
            if os.name == "posix":
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(where)
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {address}: {getattr(error, 'strerror', error)}") from None
    return listener


def url_of(listener: socket.socket, *, from_afar: bool = False) -> str:
    """Where to reach `listener`. One on every interface goes by loopback, or from afar by the host's name."""
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname() if from_afar else {"0.0.0.0": "127.0.0.1", "::": "::1"}[host]
    return str(URL.build(scheme="http", host=host, port=port))


def monitoring_routes(registry: CollectorRegistry) -> list[web.RouteDef]:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    ProcessCollector(registry=registry)
    return [web.get("/metrics", make_aiohttp_handler(registry)), web.get("/healthz", healthz)]


@asynccontextmanager
async def serve(routes: list[web.RouteDef], listener: socket.socket) -> AsyncIterator[None]:
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5, auto_decompress=False)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=1024).start()
        yield
    finally:
        await runner.cleanup()
