"""A model repository on the Hugging Face Hub, read without transformers or PyTorch."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import disable_progress_bars

from multibox.models.hub import HUB_PREFIX, configure_hub_requests, fetch_hub_file
from multibox.models.metadata import get_export_format, get_ncnn_weights_path, read_metadata
from multibox.utils.errors import MultiboxError, summarize_error
from multibox.utils.files import read_json

logger = logging.getLogger(__name__)

_NAME_PATTERN = re.compile(
    r"(?P<id>[\w.-]+/[\w.-]+)(/(?P<file>[^@]+))?(@(?P<revision>[\w./-]+))?", re.ASCII
)
_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
_ATTRIBUTES_FILE = ".gitattributes"  # every repository has this small file
_UPDATE_TIMEOUT_SECONDS = 3
# Keys by which transformers and timm identify the architecture in `_CONFIG_FILE`.
_ARCHITECTURE_KEYS = frozenset({"model_type", "architectures", "architecture"})
# Configuration keys that can name code to download and run, or a pickle to load.
_UNSAFE_KEY = re.compile(r"_implementation(_internal)?$|^auto_map$|^transformers_weights$")


class Repository:
    """The files of `hf:OWNER/NAME[/FILE][@REVISION]`, or of a `save_pretrained` `hf:DIRECTORY`."""

    def __init__(self, name: str) -> None:
        self.name, self._has_logged_download = name, False
        self.id: str | None = None  # `None` for a local directory
        self._model_file: str | None = None
        self.directory = Path(name.removeprefix(HUB_PREFIX)).expanduser()
        if (self.directory / _CONFIG_FILE).is_file():
            return
        match = _NAME_PATTERN.fullmatch(name.removeprefix(HUB_PREFIX))
        if not match or (match["file"] and not _is_model_file(match["file"])):
            raise MultiboxError(
                f"{name}: expected hf:OWNER/NAME, as in hf:facebook/detr-resnet-50, "
                "hf:OWNER/NAME/FILE for a model file or an export, "
                f"or hf:DIRECTORY for a directory that contains {_CONFIG_FILE}."
            )
        self.id, self._model_file, self.revision = match["id"], match["file"], match["revision"]
        self._requested_revision = self.revision
        if not self._model_file and (path := self.fetch_file(_CONFIG_FILE)):
            # The cache names the directory by its commit. Pin all later downloads to that commit.
            self.directory, self.revision = path.parent, path.parent.name

    def read_config(self, filename: str = _CONFIG_FILE) -> dict[str, Any]:
        """Return a JSON file without its unsafe keys, or `{}` if the file does not exist."""
        if not (path := self.fetch_file(filename)):
            return {}
        text = json.dumps(read_json(path, dict[str, Any]))
        return json.loads(text, object_hook=_drop_unsafe_keys)

    def fetch_weights(self) -> None:
        """Ensure that `directory` contains the weights, as one file or as shards."""
        if self.fetch_file(_WEIGHTS_FILE):
            return
        shards = set(self.read_config(f"{_WEIGHTS_FILE}.index.json").get("weight_map", {}).values())
        if not (shards and all(s.endswith(".safetensors") and self.fetch_file(s) for s in shards)):
            raise MultiboxError(
                f"{self.name}: has no {_WEIGHTS_FILE}. Other weight formats are not read, because "
                "loading them can run code."
            )

    def fetch_multibox_model(self) -> Path | None:
        """Return the cached model file or export, or `None` for a transformers repository."""
        if not (filename := self._model_file):
            if self.id is None or self.read_config().keys() & _ARCHITECTURE_KEYS:
                return None
            filename = _WEIGHTS_FILE if self.fetch_file(_WEIGHTS_FILE) else self._find_model_file()
        path = self._require_file(filename)
        if self._update_revision(cached_commit=path.parents[filename.count("/")].name):
            return Repository(self.name).fetch_multibox_model()
        if get_export_format(path) == "NCNN":
            self._require_file(get_ncnn_weights_path(Path(filename)).as_posix())
        if not get_export_format(path) and "multibox" not in read_metadata(path):
            raise MultiboxError(
                f"{self.name}: {filename} is not a multibox model, and no {_CONFIG_FILE} "
                "describes it as a transformers detector."
            )
        return path

    def _update_revision(self, cached_commit: str) -> bool:
        """Point the cached revision at the hub's latest commit, and return whether it changed.

        A multibox model is retrained and uploaded under the same name. If the hub is unreachable,
        the cached commit stays in use.
        """
        repo_id, revision = str(self.id), self._requested_revision
        if self._has_logged_download or revision == cached_commit:
            return False
        logger.info("Checking huggingface.co/%s for a newer upload", repo_id)
        try:
            with self._wrap_download_errors(), configure_hub_requests(), disable_progress_bars():
                url = hf_hub_url(repo_id, _ATTRIBUTES_FILE, revision=revision)
                metadata = get_hf_file_metadata(url, timeout=_UPDATE_TIMEOUT_SECONDS)
                if metadata.commit_hash == cached_commit:
                    return False
                path = hf_hub_download(repo_id, _ATTRIBUTES_FILE, revision=revision)
        except MultiboxError as error:
            logger.info("%s Using the cached copy.", error)
            return False
        return Path(path).parent.name != cached_commit

    def _find_model_file(self) -> str:
        """Return the name of the only `.safetensors` file or, if there is none, the only export."""
        if not (names := self._list_cached_model_files()):
            with self._wrap_download_errors(), configure_hub_requests(), disable_progress_bars():
                # This call caches the file listing.
                snapshot_download(
                    str(self.id), revision=self.revision, allow_patterns=_ATTRIBUTES_FILE
                )
            names = self._list_cached_model_files()
        if not names:
            raise MultiboxError(
                f"{self.name}: has no multibox model file, and no {_CONFIG_FILE} of a transformers "
                "detector."
            )
        if len(names) > 1:
            raise MultiboxError(
                f"{self.name}: has {len(names)} model files: {', '.join(names)}. "
                f"Select one, as in {HUB_PREFIX}{self.id}/{names[0]}."
            )
        return names[0]

    def _list_cached_model_files(self) -> list[str]:
        try:
            files = get_cached_repo_tree(str(self.id), revision=self.revision)
        except errors.CachedRepoTreeNotFoundError:
            return []
        names = sorted(file.path for file in files if _is_model_file(file.path))
        return [name for name in names if name.endswith(".safetensors")] or names

    def _require_file(self, filename: str) -> Path:
        if path := self.fetch_file(filename):
            return path
        raise MultiboxError(f"{self.name}: the repository has no file {filename}.")

    def fetch_file(self, filename: str) -> Path | None:
        if self.id is None:
            return path if (path := self.directory / filename).is_file() else None
        with self._wrap_download_errors():
            try:
                return fetch_hub_file(self.id, filename, self._prepare_download, self.revision)
            except errors.LocalEntryNotFoundError:  # a FileNotFoundError, but for no response
                raise
            except errors.EntryNotFoundError, FileNotFoundError:
                return None

    @contextmanager
    def _wrap_download_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub client and its HTTP library share no base class
            raise MultiboxError(f"{self.name}: {_describe_download_error(error)}.") from error

    def _prepare_download(self) -> None:
        """Log the first download, and check connectivity."""
        if self._has_logged_download or self.id is None:
            return
        self._has_logged_download = True
        logger.info("Downloading %s from huggingface.co/%s", self.name, self.id)
        # Without a network this fails immediately, whereas a download retries for half a minute.
        with suppress(errors.HfHubHTTPError), configure_hub_requests():
            url = hf_hub_url(self.id, _CONFIG_FILE, revision=self.revision)
            get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _is_model_file(filename: str) -> bool:
    return filename.endswith(".safetensors") or get_export_format(Path(filename)) is not None


def _drop_unsafe_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not _UNSAFE_KEY.search(key)}


def _describe_download_error(error: BaseException) -> str:
    match error:
        case errors.LocalEntryNotFoundError() if error.__cause__:  # the hub did not respond
            return _describe_download_error(error.__cause__)
        case errors.GatedRepoError():
            return "this model is gated. Accept its license on its page, and run `hf auth login`"
        case errors.RevisionNotFoundError():
            return "the repository has no such revision"
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403, 404):
            return "the hub has no model of this name, or it is private (run `hf auth login`)"
        case errors.OfflineModeIsEnabled():
            return "not in the cache, and HF_HUB_OFFLINE disables downloads"
        case errors.HfHubHTTPError() | errors.HFValidationError():
            return f"could not be downloaded ({summarize_error(error)})"
        case OSError(errno=int()) if error.filename:
            return f"could not be written to the cache ({error})"
    return f"could not be downloaded ({summarize_error(error)}). Check the network, and try again"
