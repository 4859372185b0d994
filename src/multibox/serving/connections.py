"""The listening socket, and the timeout and limit on connections that uvicorn does not provide."""

import asyncio
import socket
import sys
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from multibox.utils.errors import MultiboxError

_MAX_CONNECTIONS = 4096
_LISTEN_BACKLOG = 2048
# asyncio accepts a whole batch before any protocol runs. A large one would exhaust file descriptors
# before an idle connection could be closed.
_ACCEPT_BATCH_SIZE = 8


class Server(uvicorn.Server):
    """A server that idle connections cannot exhaust.

    A connection is idle while it has no request in progress, which includes incomplete headers. It
    is closed after `header_timeout_seconds`, or earlier if there are over `max_connections`.
    """

    def __init__(self, app: ASGIApp, header_timeout_seconds: float, max_connections: int) -> None:
        self.header_timeout_seconds, self.max_connections = header_timeout_seconds, max_connections
        self.open_connections: dict[_Connection, None] = {}  # ordered by time of last response
        config = uvicorn.Config(
            app,
            http=cast(type[asyncio.Protocol], partial(_Connection, self)),
            loop="asyncio",  # uvloop ignores `_ACCEPT_BATCH_SIZE`
            backlog=_ACCEPT_BATCH_SIZE,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:  # asyncio also applied the batch size to the kernel's queue
            listener.listen(_LISTEN_BACKLOG)


class _Connection(H11Protocol):
    def __init__(self, owner: Server, **options: Any) -> None:
        super().__init__(**options)
        self._owner = owner
        self._timer: asyncio.TimerHandle | None = None
        self._unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()
        connections = self._owner.open_connections
        if len(connections) > self._owner.max_connections:
            # There is always a match, because this connection is idle.
            next(connection for connection in connections if connection._is_idle())._abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unregister()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def _is_idle(self) -> bool:
        """Return whether the client has yet to send headers, or to read a response."""
        return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

    def _restart_timer(self) -> None:
        self._unregister()
        self._owner.open_connections[self] = None
        self._unsent_bytes = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self._owner.header_timeout_seconds, self._handle_timeout)

    def _handle_timeout(self) -> None:
        is_downloading = 0 < self.transport.get_write_buffer_size() < self._unsent_bytes
        if self._is_idle() and not is_downloading:
            self._abort()
        else:
            self._restart_timer()

    def _abort(self) -> None:
        self._unregister()
        self.transport.abort()  # `close` would wait for the client to read buffered data

    def _unregister(self) -> None:
        self._owner.open_connections.pop(self, None)
        if self._timer:
            self._timer.cancel()


def get_connection_limit() -> int:
    """Return a connection count that leaves half of the file descriptors for uploads."""
    if sys.platform == "win32":
        return _MAX_CONNECTIONS
    import resource

    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        return _MAX_CONNECTIONS
    return min(_MAX_CONNECTIONS, descriptor_limit // 2)


def create_listener(host: str, port: int) -> socket.socket:
    """Create a listening TCP socket. Port 0 selects a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not host:  # this would bind all interfaces, but is more likely an unset shell variable
        raise MultiboxError("--host is empty. Use 0.0.0.0 to listen on all interfaces.")
    if not 0 <= port < 2**16:
        raise MultiboxError(f"--port must be from 0 to 65535, not {port}.")
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise MultiboxError(
            f"Cannot listen on {host}, port {port}: {cause}. Try another --host or --port."
        ) from error
    # With Nagle's algorithm, the response body waits about 40 ms for the ACK of the header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
