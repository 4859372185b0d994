"""Read the tensors of a PyTorch, Jittor or safetensors checkpoint without running code from it.

A restricted unpickler maps each allowed global to a stub and imports nothing. It cannot be replaced
by `torch.load(weights_only=True)`, which rejects the pre-1.6 format that most SSD checkpoints have,
and Jittor's pickles.
"""

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha1
from io import BytesIO
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from multibox.utils.errors import MultiboxError

_SUPPORTED = "Supported: PyTorch files (zip or legacy format), Jittor pickles and safetensors."
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_JITTOR_MAGIC = b"HCAJSLHD"  # ends the file, after the SHA-1 of the pickle
_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")  # where trainers nest the weights


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    from_numpy: bool  # whether the weights were NumPy arrays, as Jittor saves them
    priors: Tensor | None  # (P, 4) as fractions of the input size, if a whole model was pickled


def read_checkpoint(path: Path) -> Checkpoint:
    """Detect the format of `path` from its content, and read its tensors."""
    if not path.is_file():
        raise MultiboxError(f"{path}: no such checkpoint file.")
    with path.open("rb") as file:
        header = file.read(9)
        file.seek(0)
        if header.startswith(b"PK\x03\x04"):
            format_name, read = "PyTorch zip file", _read_torch_zip
        elif header[8:] == b"{":
            format_name, read = "safetensors file", _read_safetensors
        elif header.startswith(b"\x80"):
            format_name, read = "pickle", _read_pickle
        else:
            reason = f"starts with {header!r}" if header else "is empty"
            raise MultiboxError(f"{path}: not a checkpoint; the file {reason}. {_SUPPORTED}")
        try:
            return _extract_weights(read(file))
        except ForbiddenGlobalError as error:
            raise MultiboxError(
                f"{path}: refused, because loading it would run {str(error)!r}. Only tensors and "
                "a few known classes are read. If you trust the file, load it in its own project "
                "and save the model's `state_dict()`."
            ) from error
        except Exception as error:  # a corrupt pickle can raise almost any exception
            raise MultiboxError(
                f"{path}: a {format_name} of {path.stat().st_size:,} bytes that is truncated or "
                f"corrupt ({error}). {_SUPPORTED}"
            ) from error


def _extract_weights(model: Any) -> Checkpoint:
    if isinstance(model, dict):
        model = next((model[key] for key in _STATE_DICT_KEYS if key in model), model)
    weights = {
        name.removeprefix("module."): value  # `DataParallel` adds this prefix
        for name, value in _flatten(model)
        if isinstance(value, Tensor | _ArrayStub) and not name.endswith("num_batches_tracked")
    }
    arrays = {name: v.tensor for name, v in weights.items() if isinstance(v, _ArrayStub)}
    priors = getattr(model, "priors_cxcy", None)
    tensors: dict[str, Any] = weights | arrays
    return Checkpoint(tensors, bool(arrays), priors if isinstance(priors, Tensor) else None)


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the leaves of nested dictionaries and pickled modules, named as in a state dict."""
    if isinstance(value, PickleStub):
        for group in ("_parameters", "_buffers", "_modules"):
            yield from _flatten(vars(value).get(group, {}), prefix)
    elif isinstance(value, dict):
        for name, child in value.items():
            yield from _flatten(child, f"{prefix}{name}.")
    else:
        yield prefix.removesuffix("."), value


def _read_safetensors(file: IO[bytes]) -> Any:
    return safetensors.torch.load(file.read())


def _read_torch_zip(file: IO[bytes]) -> Any:
    with ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = RestrictedUnpickler(BytesIO(archive.read(f"{root}/data.pkl")))
        content = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{root}/data/{key}") as entry:
                _fill_storage(storage, entry)
    return content


def _read_pickle(file: IO[bytes]) -> Any:
    """Read a plain pickle, or PyTorch's pre-1.6 format: five pickles followed by the storages."""
    content = RestrictedUnpickler(file).load()
    if not (isinstance(content, int) and content == _LEGACY_TORCH_MAGIC):
        _verify_jittor_checksum(file)
        return content
    for _ in ("format version", "system information"):
        RestrictedUnpickler(file).load()
    unpickler = RestrictedUnpickler(file)
    content = unpickler.load()
    for key in RestrictedUnpickler(file).load():
        file.read(8)  # the element count, which the pickle also gives
        _fill_storage(unpickler.storages.pop(key), file)
    if unpickler.storages:
        raise EOFError("some tensors have no data")
    return content


def _fill_storage(storage: Tensor, file: IO[bytes]) -> None:
    data = file.read(storage.nbytes)
    if len(data) < storage.nbytes:
        raise EOFError("the file ends inside a tensor")
    storage.view(torch.uint8).numpy().data[:] = data


def _verify_jittor_checksum(file: IO[bytes]) -> None:
    pickle_size = file.tell()
    if trailer := file.read():
        file.seek(0)
        if trailer != sha1(file.read(pickle_size)).digest() + _JITTOR_MAGIC:
            raise ValueError("Jittor's checksum does not match")


class ForbiddenGlobalError(pickle.UnpicklingError):
    """The pickle references a class or function that is not in the allowlist."""


class PickleStub:
    """Replaces a pickled object, such as a layer, and only stores its attributes."""


class _DTypeStub:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: object) -> None:
        pass


class _ArrayStub:
    """Replaces a NumPy array."""

    tensor: Tensor

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.tensor = _rebuild_array(data, dtype, shape, "F" if is_fortran else "C").tensor


def _rebuild_array(
    data: bytes, dtype: _DTypeStub, shape: tuple[int, ...], order: Any, axes: Any = None
) -> _ArrayStub:
    """Replace NumPy's `_frombuffer`. A transposed array has the `axes` that restore its order."""
    stub = _ArrayStub()
    array = np.frombuffer(data, dtype.code).reshape(shape, order=order if axes is None else "C")
    stub.tensor = torch.tensor(array if axes is None else array.transpose(axes))
    return stub


def _rebuild_tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *_: object) -> Tensor:
    return storage.as_strided(tuple(shape), tuple(strides), storage.storage_offset() + offset)


def _unwrap_value(value: object = None, *_: object) -> object:
    return value


def _discard_value(*_: object) -> None:
    return None


_STORAGE_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_STUBBED_CLASSES = (
    "model.SSD300",  # sgrvinod's tutorial pickles its whole model and optimizer
    "model.VGGBase",
    "model.AuxiliaryConvolutions",
    "model.PredictionConvolutions",
    "torch.nn.modules.conv.Conv2d",
    "torch.nn.modules.pooling.MaxPool2d",
    "torch.nn.parallel.data_parallel.DataParallel",
    "torch.optim.sgd.SGD",
    "argparse.Namespace",  # torchvision's training script saves its arguments
)
_ALLOWED_GLOBALS: dict[str, object] = {
    "builtins.dict": dict,
    "builtins.set": set,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # bytes, in protocol 2
    "collections.Counter": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda _factory=None: {},
    "numpy.dtype": _DTypeStub,
    "numpy.ndarray": _ArrayStub,
    "numpy.core.multiarray._reconstruct": _ArrayStub,
    "numpy.core.multiarray.scalar": _discard_value,
    "numpy.core.numeric._frombuffer": _rebuild_array,
    "jittor.Var": _unwrap_value,
    "jittor.jittor_core.Var": _unwrap_value,
    "jittor_core.Var": _unwrap_value,
    "torch._utils._rebuild_parameter": _unwrap_value,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch.device": _discard_value,
    "torch.nn.backends.thnn._get_thnn_function_backend": _discard_value,  # until PyTorch 1.2
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **{f"torch.cuda.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
    **dict.fromkeys(_STUBBED_CLASSES, PickleStub),
}


class RestrictedUnpickler(pickle.Unpickler):
    """PyTorch stores tensor data outside the pickle, so the caller must fill `storages`."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        if (full_name := f"{module}.{name}") not in _ALLOWED_GLOBALS:
            raise ForbiddenGlobalError(full_name)
        return _ALLOWED_GLOBALS[full_name]

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case "module", stub, *_:  # the legacy format stores each layer class with its source
                return stub
            case "storage", dtype, key, _, count, *view:
                storage = self.storages.setdefault(key, torch.empty(count, dtype=dtype))
                return storage[view[0][1] :] if any(view) else storage
        raise pickle.UnpicklingError("a persistent id does not refer to a tensor")
