"""Request limits and image uploads. Request content is never interpreted as a path or URL."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from multibox.serving.schema import PredictOptions
from multibox.utils.errors import MultiboxError

_MAX_FORM_FIELDS = 1000  # `classes` may be repeated
_MAX_FIELD_BYTES = 1024
_UPLOADS_PER_REQUEST_SLOT = 2
_NO_IMAGE_MESSAGE = "No image. Send one as the request body, or as a file in a multipart form."
# `curl --data-binary @image -d score=0.9` appends this to the image, where decoders ignore it.
_APPENDED_OPTION = re.compile(rf"&({'|'.join(PredictOptions.model_fields)})=[ -~]*\Z".encode())


@dataclass(frozen=True)
class RequestLimits:
    max_megabytes: float  # of a request body
    max_megapixels: float  # of the image
    max_requests: int  # queued or running, counted from the end of the upload
    upload_timeout_seconds: float = 60  # for the whole body
    read_timeout_seconds: float = 20  # between two chunks of the body

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise MultiboxError(f"--{name.replace('_', '-')} must be above 0, not {value}.")


class Upload(NamedTuple):
    """An image file. Over 1 MB, it is held in an anonymous temporary file instead of in memory."""

    file: IO[bytes]
    byte_count: int
    name: str = "upload"
    fields: Sequence[tuple[str, str]] = ()  # the form's other fields

    def read_content(self) -> bytes:
        self.file.seek(0)
        return self.file.read()


def make_busy_error() -> HTTPException:
    message = "The server is busy. Try again in a moment."
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"})


class UploadReceiver:
    """Receives request bodies within the limits. Use it from a single event loop.

    When too many uploads are in progress, the one that has been stalled longest is evicted, so
    stalled clients never block a new request.
    """

    def __init__(self, limits: RequestLimits) -> None:
        self._limits = limits
        self._pending_reads: dict[asyncio.Timeout, None] = {}  # oldest first

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Upload]:
        """Yield the request body, or the single file of a multipart form, and then discard it."""
        content_type = request.headers.get("content-type", "").lower()
        read_upload = _read_form if content_type.startswith("multipart/form-data") else _read_body
        with ExitStack() as files:
            try:
                async with aclosing(self._stream_body(request)) as chunks:
                    upload = await read_upload(request, chunks, files)
            except OSError as error:  # no disk space or file descriptor for the temporary file
                message = f"The server cannot buffer the upload: {error.strerror}."
                raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message) from error
            if not upload.byte_count:
                raise HTTPException(HTTPStatus.BAD_REQUEST, _NO_IMAGE_MESSAGE)
            yield upload

    async def _stream_body(self, request: Request) -> AsyncGenerator[bytes]:
        self._check_size(int(request.headers.get("content-length", 0)))
        deadline = asyncio.get_running_loop().time() + self._limits.upload_timeout_seconds
        received_bytes = 0
        async with aclosing(request.stream()) as chunks:
            while chunk := await self._read_chunk(chunks, deadline):
                received_bytes += len(chunk)
                self._check_size(received_bytes)
                yield chunk

    async def _read_chunk(self, chunks: AsyncIterator[bytes], upload_deadline: float) -> bytes:
        now, limits = asyncio.get_running_loop().time(), self._limits
        if len(self._pending_reads) >= _UPLOADS_PER_REQUEST_SLOT * limits.max_requests:
            self._evict_oldest_read()
        timeout = asyncio.timeout_at(min(upload_deadline, now + limits.read_timeout_seconds))
        self._pending_reads[timeout] = None
        try:
            async with timeout:
                return await anext(chunks)
        except TimeoutError as error:
            if timeout not in self._pending_reads:
                raise make_busy_error() from error
            message = (
                f"The upload took over {limits.upload_timeout_seconds:g} seconds, "
                f"or stalled for {limits.read_timeout_seconds:g} seconds."
            )
            headers = {"Connection": "close"}
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message, headers) from error
        finally:
            self._pending_reads.pop(timeout, None)

    def _evict_oldest_read(self) -> None:
        timeout = next(iter(self._pending_reads))
        del self._pending_reads[timeout]
        if not timeout.expired():
            timeout.reschedule(0)

    def _check_size(self, byte_count: int) -> None:
        # `FastAPI(max_body_size=)` would respond in plain text, and this API's errors are all JSON.
        if byte_count > self._limits.max_megabytes * 1e6:
            message = (
                f"The request is over this server's limit of {self._limits.max_megabytes:g} MB."
            )
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


async def _read_body(request: Request, chunks: AsyncGenerator[bytes], files: ExitStack) -> Upload:
    file = files.enter_context(SpooledTemporaryFile(MultiPartParser.spool_max_size))  # noqa: SIM115
    writer = UploadFile(file)  # type: ignore[arg-type]  # writes to disk off the event loop
    async for chunk in chunks:
        await writer.write(chunk)
    byte_count = file.tell()
    if "urlencoded" in request.headers.get("content-type", ""):
        file.seek(max(0, byte_count - _MAX_FIELD_BYTES))
        if match := _APPENDED_OPTION.search(file.read()):
            message = f"{match[1].decode()}: send it in the query string or in a multipart form."
            raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, message)
    return Upload(file, byte_count)


async def _read_form(request: Request, chunks: AsyncGenerator[bytes], files: ExitStack) -> Upload:
    parser = MultiPartParser(
        request.headers,
        chunks,
        max_files=1,
        max_fields=_MAX_FORM_FIELDS,
        max_part_size=_MAX_FIELD_BYTES,
    )
    try:
        items = (await parser.parse()).multi_items()
    except MultiPartException as error:
        message = f"Invalid form: {error.message} Send the image as one part with a file name."
        raise HTTPException(HTTPStatus.BAD_REQUEST, message) from error
    fields = [(name, value) for name, value in items if isinstance(value, str)]
    for _, part in items:
        if isinstance(part, UploadFile):
            file = files.enter_context(part.file)
            return Upload(file, part.size or 0, part.filename or "upload", fields)
    raise HTTPException(HTTPStatus.BAD_REQUEST, _NO_IMAGE_MESSAGE)
