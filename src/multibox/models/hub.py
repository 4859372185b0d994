"""Cached downloads from the Hugging Face hub. A cache hit makes no network request."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from os import PathLike, fspath
from pathlib import Path
from threading import RLock

from safetensors import SafetensorError, safe_open

from multibox.utils.files import compute_sha256

logger = logging.getLogger(__name__)

HUB_PREFIX = "hf:"

_SETTINGS_LOCK = RLock()
# Users disable a timeout by setting it to years, which overflows in the hub client.
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60


def get_hub_name(model: object) -> str | None:
    """Return `model` as a string if it starts with `hf:`, or else `None`."""
    name = fspath(model) if isinstance(model, str | PathLike) else ""
    return name if name.startswith(HUB_PREFIX) else None


def fetch_hub_file(
    repo_id: str, filename: str, on_download: Callable[[], None], revision: str | None = None
) -> Path:
    """Return the cached file. If it is missing or corrupt, call `on_download` and download it.

    Raises `FileNotFoundError` if the cache records that the repository has no such file. Errors of
    the hub client propagate.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repo_id, filename, revision=revision)
    if is_cached := isinstance(cached, str):
        if _is_intact(Path(cached)):
            return Path(cached)
        logger.warning("The cached %s of %s is corrupt and will be replaced.", filename, repo_id)
    elif cached is not None:
        raise FileNotFoundError(f"{repo_id} has no {filename}")
    on_download()
    with configure_hub_requests():
        return Path(hf_hub_download(repo_id, filename, revision=revision, force_download=is_cached))


def configure_hub_requests() -> AbstractContextManager[None]:
    """Temporarily disable the hub client's telemetry and cap its timeouts."""
    from huggingface_hub import constants

    return override_hub_settings(
        HF_HUB_DISABLE_TELEMETRY=True,
        HF_HUB_ETAG_TIMEOUT=min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS),
        HF_HUB_DOWNLOAD_TIMEOUT=min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS),
    )


@contextmanager
def override_hub_settings(**settings: object) -> Iterator[None]:
    """Temporarily set constants of the hub client, which reads the environment only on import."""
    from huggingface_hub import constants

    with _SETTINGS_LOCK:
        previous = {name: getattr(constants, name) for name in settings}
        vars(constants).update(settings)
        try:
            yield
        finally:
            vars(constants).update(previous)


def _is_intact(path: Path) -> bool:
    """Check a cached file against its SHA-256 or, if that is unknown, its safetensors header."""
    # A snapshot entry links to a blob that is named by its ETag, the SHA-256 for a large file. Read
    # only that link: with Xet, the blob is itself a link to a file that is named by another hash.
    if path.is_symlink() and re.fullmatch("[0-9a-f]{64}", blob_name := path.readlink().name):
        return compute_sha256(path).hex() == blob_name
    if path.suffix != ".safetensors":
        return True
    with suppress(SafetensorError), safe_open(path, "numpy"):
        return True
    return False
