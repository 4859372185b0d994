"""A client for the REST API of one Label Studio server."""

import os
import re
import time
from base64 import urlsafe_b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException
from ipaddress import ip_address
from itertools import count
from math import inf
from typing import Any, Self
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

import msgspec

from multibox.serving.access import parse_origin
from multibox.utils.errors import MultiboxError, summarize_error
from multibox.utils.files import parse_json

API_KEY_VARIABLE = "LABEL_STUDIO_API_KEY"  # as in Label Studio's own SDK

_TIMEOUT_SECONDS = 30
_ACCESS_TOKEN_SECONDS = 60  # Label Studio's access tokens expire after five minutes
_PAGE_SIZE = 100
_STORAGE_SCHEMES = ("s3", "gs", "azure-blob")
_FILE_DIRECTORIES = ("/data/", "/storage-data/")  # uploads and local files, as opposed to the API
_IS_ANNOTATED = {
    "filter": "filter:tasks:total_annotations",
    "operator": "greater",
    "type": "Number",
    "value": 0,
}


class Annotation(msgspec.Struct):
    """The fields of an annotation that `data.formats.label_studio` reads."""

    result: list[dict[str, Any]] | None = None
    was_cancelled: bool | None = None
    ground_truth: bool | None = None
    created_at: str | None = None


class Task(msgspec.Struct):
    id: int
    data: dict[str, Any]
    annotations: list[Annotation] = []


class _TaskPage(msgspec.Struct):
    tasks: list[Task]
    total: int


class _Project(msgspec.Struct):
    label_config: str


class _AccessToken(msgspec.Struct):
    access: str


class _RedirectHandler(HTTPRedirectHandler):
    """Calls `check_redirect(url, new_url)`, which may raise, before it follows a redirect."""

    def __init__(self, check_redirect: Callable[[str, str], None]) -> None:
        self._check_redirect = check_redirect

    def redirect_request(
        self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> Request | None:
        fp.close()  # the body of a redirect is not needed, and has no size limit
        self._check_redirect(req.full_url, newurl)
        return super().redirect_request(req, fp, code, msg, headers, newurl)


class _ProxyHandler(ProxyHandler):
    """Bypasses the proxy for loopback hosts, whose token it would receive in plain text."""

    def proxy_open(self, req: Request, proxy: str, type: str) -> Any:
        host = urlsplit(req.full_url).hostname or ""
        is_local = host.rpartition(".")[2] == "localhost"
        with suppress(ValueError):  # `host` is a name
            is_local = ip_address(host).is_loopback or ip_address(host).is_unspecified
        return None if is_local else super().proxy_open(req, proxy, type)


class LabelStudioClient:
    """Requests only `url`, its cloud storage and `image_origins`. Only `url` gets `api_key`."""

    def __init__(self, url: str, api_key: str, image_origins: Sequence[str] = ()) -> None:
        self.url, self._api_key = url.rstrip("/") + "/", api_key
        self._origin = _get_origin(url)
        if not self._origin:
            raise MultiboxError(
                f"--label-studio must be a URL such as http://localhost:8080, not {url!r}."
            )
        origins = {origin: _get_origin(origin) for origin in image_origins}
        if invalid := [text for text, origin in origins.items() if not origin]:
            raise MultiboxError(
                f"--image-origins must be like https://images.example.com, not {invalid[0]!r}."
            )
        self._image_origins = set(origins.values())
        self._access_token, self._token_expiry = "", -inf
        self._opener = build_opener(_RedirectHandler(self._check_redirect), _ProxyHandler())

    @classmethod
    def from_options(cls, url: str, image_origins: Sequence[str] | str | None) -> Self:
        """Read the API key from the environment, and check that the server at `url` accepts it."""
        api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not re.fullmatch("[!-~]+", api_key):
            raise MultiboxError(
                f"--label-studio requires {API_KEY_VARIABLE}: set it to an access token from "
                "Label Studio's Account & Settings page."
            )
        origins = [image_origins] if isinstance(image_origins, str) else image_origins or ()
        client = cls(url, api_key, origins)
        client._fetch_json("api/current-user/whoami", dict)
        return client

    def fetch_label_config(self, project_id: int) -> str:
        return self._fetch_json(f"api/projects/{project_id}/", _Project).label_config

    def fetch_annotated_tasks(self, project_id: int) -> list[Task]:
        """List the tasks, sorted by id. An export would leave a file on the server each time."""
        filters = {"filters": {"conjunction": "and", "items": [_IS_ANNOTATED]}}
        query = {
            "project": project_id,
            "query": msgspec.json.encode(filters),
            "fields": "all",  # selecting with `include` would also empty the annotations
            "resolve_uri": 0,
            "page_size": _PAGE_SIZE,
        }
        tasks: dict[int, Task] = {}
        for number in count(1):
            page = self._fetch_json(f"api/tasks/?{urlencode(query | {'page': number})}", _TaskPage)
            tasks |= {task.id: task for task in page.tasks}
            if not page.tasks or number * _PAGE_SIZE >= page.total:
                break
        return [tasks[task_id] for task_id in sorted(tasks)]

    def fetch_image(self, task_id: int, reference: object, max_bytes: float) -> bytes:
        """Download the image that the data of a task refers to."""
        if not isinstance(reference, str) or not (origin := self._get_reference_origin(reference)):
            raise MultiboxError(f"{str(reference)[:100]!r} is not the URL of an image.")
        if origin in _STORAGE_SCHEMES:  # Label Studio proxies it, or redirects to a presigned URL
            query = urlencode({"fileuri": urlsafe_b64encode(reference.encode())})
            return self._fetch(f"{self.url}tasks/{task_id}/resolve/?{query}", max_bytes)
        url = urljoin(self.url, quote(reference, safe="%/:?=&+,;@[]~!$'()*"))
        if origin == self._origin and self._is_file_url(url):
            return self._fetch(url, max_bytes)
        if origin in self._image_origins:
            return self._send_request(Request(url), max_bytes)
        raise MultiboxError(
            f"{url.partition('?')[0]} is not a file of {self.url}. "
            f"Pass --image-origins {origin} to download images from there."
        )

    def _is_file_url(self, url: str) -> bool:
        """Return whether `url` stays in `_FILE_DIRECTORIES` when the server normalizes it."""
        path, base_path = unquote(urlsplit(url).path), unquote(urlsplit(self.url).path)
        if ".." in re.split(r"[/\\]", path):
            return False
        return path.removeprefix(base_path.rstrip("/")).startswith(_FILE_DIRECTORIES)

    def _check_redirect(self, url: str, new_url: str) -> None:
        origin = _get_origin(new_url)
        is_presigned = url.startswith(f"{self.url}tasks/")  # Label Studio resolved a storage URI
        if not origin or not (is_presigned or origin in {_get_origin(url), *self._image_origins}):
            raise MultiboxError(
                f"{url.partition('?')[0]} redirects to {new_url.partition('?')[0]}, "
                "which is not in --image-origins."
            )

    def _get_reference_origin(self, reference: str) -> str | None:
        """Return the origin of an absolute or relative URL, or the scheme of a storage URI."""
        if (scheme := reference.partition("://")[0]) in _STORAGE_SCHEMES:
            return scheme
        return self._origin if re.match("/[^/]", reference) else _get_origin(reference)

    def _fetch_json[T](self, path: str, schema: type[T]) -> T:
        return parse_json(self._fetch(self.url + path), schema, self.url + path.partition("?")[0])

    def _fetch(self, url: str, max_bytes: float = inf) -> bytes:
        request = Request(url)
        request.add_unredirected_header("Authorization", self._get_authorization())
        return self._send_request(request, max_bytes)

    def _get_authorization(self) -> str:
        """A personal access token is a JWT refresh token. A legacy token is sent as it is."""
        if self._api_key.count(".") != 2:
            return f"Token {self._api_key}"
        if time.monotonic() > self._token_expiry:
            url, body = f"{self.url}api/token/refresh/", {"refresh": self._api_key}
            request = Request(url, msgspec.json.encode(body), {"Content-Type": "application/json"})
            self._access_token = parse_json(self._send_request(request), _AccessToken, url).access
            self._token_expiry = time.monotonic() + _ACCESS_TOKEN_SECONDS
        return f"Bearer {self._access_token}"

    def _send_request(self, request: Request, max_bytes: float = inf) -> bytes:
        name = request.full_url.partition("?")[0]  # a query may contain a signature
        try:
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read(None if max_bytes == inf else int(max_bytes) + 1)
        except HTTPError as error:
            error.close()
            hint = f" Check {API_KEY_VARIABLE}." if error.code == HTTPStatus.UNAUTHORIZED else ""
            raise MultiboxError(f"{name}: {error.code} {error.reason}.{hint}") from error
        except (OSError, HTTPException) as error:
            raise MultiboxError(
                f"{name}: the request failed ({summarize_error(error)})."
            ) from error
        if len(content) > max_bytes:
            raise MultiboxError(f"{name} is over --max-megabytes, {max_bytes / 1e6:g} MB.")
        return content


def _get_origin(url: str) -> str | None:
    match = re.match(r"https?://[^/?#]+", url, re.IGNORECASE)
    return parse_origin(match[0]) if match else None
