"""Access control: the Host header, allowed origins and the API key."""

import os
import re
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hmac import compare_digest
from http import HTTPStatus
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Self

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from multibox.utils.errors import MultiboxError

API_KEY_VARIABLE = "MULTIBOX_API_KEY"

_AUTHORITY = r"(?P<name>[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d+))?"
_DEFAULT_PORTS = {"http": "80", "https": "443"}


@dataclass(frozen=True)
class AccessPolicy:
    host: str = "127.0.0.1"  # the address or name that the server listens on
    allowed_hosts: tuple[str, ...] = ()
    cors_origins: tuple[str, ...] = ()
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def from_options(
        cls, host: str, allowed_hosts: Sequence[str] | None, cors: Sequence[str] | None
    ) -> Self:
        """Validate the options of `serve`, and read the API key from the environment."""
        names = tuple(map(_normalize_allowed_host, _to_sequence(allowed_hosts)))
        origins = tuple(map(_normalize_origin, _to_sequence(cors)))
        return cls(host.lower(), names, origins, _read_api_key())

    def is_host_allowed(self, host_header: str, local_address: str) -> bool:
        """Reject DNS rebinding, in which a website resolves its own name to a loopback address.

        IP addresses and `localhost` cannot be rebound, so they are always allowed.
        """
        is_loopback = (address := _parse_ip_address(local_address)) and address.is_loopback
        is_local_only = is_loopback and self.host not in ("0.0.0.0", "::")
        if not (is_local_only or self.allowed_hosts) or "*" in self.allowed_hosts:
            return True
        name = _parse_host_name(host_header)
        return name is not None and (
            name in ("localhost", self.host, *self.allowed_hosts)
            or name.endswith(".localhost")
            or _parse_ip_address(name) is not None
        )

    def is_authorized(self, request: Request) -> bool:
        """Accept the API key as a bearer token, or as the password that a browser prompts for."""
        if self.api_key is None:
            return True
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        key = credentials.strip().encode() if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic":
            with suppress(ValueError):
                key = b64decode(credentials).partition(b":")[2]
        return compare_digest(key, self.api_key.encode())


class AccessMiddleware:
    """Rejects requests that `policy` does not allow, before their body is read."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._check_request(Request(scope)) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send)

    def _check_request(self, request: Request) -> Response | None:
        host_header = request.headers.get("host")  # optional in HTTP/1.0; browsers always send it
        if host_header and not self._policy.is_host_allowed(host_header, request["server"][0]):
            message = f"The Host {host_header!r} is not allowed. Add it with --allowed-hosts."
            return JSONResponse({"detail": message}, HTTPStatus.FORBIDDEN)
        if request["path"] == "/health" or self._policy.is_authorized(request):
            return None
        message = (
            "The API key is missing or incorrect. Send the header `Authorization: Bearer KEY`. "
            "In a browser, enter the key as the password, with any user name."
        )
        challenges = {"WWW-Authenticate": 'Basic realm="multibox", Bearer realm="multibox"'}
        return JSONResponse({"detail": message}, HTTPStatus.UNAUTHORIZED, challenges)


def _read_api_key() -> str | None:
    if (key := os.environ.get(API_KEY_VARIABLE)) is None:
        return None
    # An empty value is more likely a missing secret than a request for an open server.
    if not re.fullmatch("[!-~]+", key := key.strip()):
        raise MultiboxError(
            f"{API_KEY_VARIABLE} must be one or more ASCII characters, without spaces. "
            "Unset it to serve without authentication."
        )
    return key


def _to_sequence(values: Sequence[str] | None) -> Sequence[str]:
    return [values] if isinstance(values, str) else values or []


def _parse_ip_address(text: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address(text.strip("[]"))
    return None


def _parse_host_name(authority: str) -> str | None:
    """Return the lowercase name in `name[:port]`, or None if `authority` is malformed."""
    match = re.fullmatch(_AUTHORITY, authority.lower())
    return match["name"].removesuffix(".") if match else None


def _normalize_allowed_host(host: str) -> str:
    if name := "*" if host == "*" else _parse_host_name(host):
        return name
    raise MultiboxError(f"--allowed-hosts must be a name such as example.com, or *, not {host!r}.")


def _normalize_origin(origin: str) -> str:
    if normalized := "*" if origin == "*" else parse_origin(origin):
        return normalized
    raise MultiboxError(
        f"--cors must be an origin such as http://localhost:3000, or *, not {origin!r}."
    )


def parse_origin(origin: str) -> str | None:
    """Return `origin` as a browser sends it: lowercase, without a default port or a final slash."""
    match = re.fullmatch(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_AUTHORITY}/?", origin.lower())
    if not match:
        return None
    scheme, name, port = match.groups()
    suffix = "" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}"
    return f"{scheme}://{name}{suffix}"
