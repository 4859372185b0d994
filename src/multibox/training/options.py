"""The options of `train`: validation, `--config` files, and a run's `settings.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from math import inf
from pathlib import Path
from typing import Any, Literal, get_type_hints

import msgspec

from multibox.data.formats.parsing import MAX_YAML_BYTES, check_yaml, read_text
from multibox.data.merge import DataPaths, resolve_data_paths
from multibox.data.reading import Reading
from multibox.models.config import Activation, Variant
from multibox.models.migrations import has_reading_options, migrate_settings
from multibox.run_directory import Run
from multibox.training.callbacks import Callback
from multibox.training.recipes import Recipe, RecipeName
from multibox.utils.class_names import Classes, Renames, parse_renames
from multibox.utils.errors import MultiboxError, make_unknown_name_error
from multibox.utils.files import write_json
from multibox.utils.options import Metric, Precision, SizeOption, check_unit_interval, parse_size
from multibox.utils.paths import StrPath

Flip = Literal["none", "horizontal", "both"]
FlipOption = Literal["auto", Flip]

# Options that concern one invocation. They are not saved, and may differ when a run resumes.
_TRANSIENT_OPTIONS = (
    *("data", "out", "resume", "config", "callbacks"),
    *("device", "precision", "workers", "cache", "compile"),
)
# These may differ too, because image files can move or be corrupted while a run is stopped.
_MUTABLE_READING_OPTIONS = ("images", "skip_unreadable")


@dataclass(frozen=True)
class TrainOptions:
    """The validated arguments of `multibox.train`, which documents them, with their defaults."""

    data: DataPaths
    _: KW_ONLY
    arch: str | None = None
    backbone: str | None = None
    recipe: RecipeName | Recipe | dict[str, Any] = "fast"
    size: SizeOption | None = None
    weights: StrPath | None = None
    minutes: float | None = None
    epochs: int | None = None
    split: str | None = None
    classes: Classes | None = None
    rename: Renames | None = None
    keep_classes: bool = False
    seed: int = 0
    out: StrPath | None = None
    resume: bool = False
    config: StrPath | None = None
    batch: int | None = None
    rate: float | None = None
    freeze: Sequence[str] | None = None
    variant: Variant | None = None
    priors: Literal["fitted", "fixed"] | None = None
    mosaic: float | None = None
    flip: FlipOption | None = None
    metric: Metric = "voc"
    device: str = "auto"
    precision: Precision = "auto"
    workers: int | None = None
    cache: float = 2.0
    compile: bool | None = None
    reading: Reading | None = None
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        if self.minutes is not None and self.epochs is not None:
            raise MultiboxError("Specify --minutes or --epochs, not both.")
        for name in ("minutes", "epochs", "batch", "rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < inf:
                raise MultiboxError(f"--{name} must be above zero, not {value}.")
        for name in ("workers", "cache"):
            if (getattr(self, name) or 0) < 0:
                raise MultiboxError(f"--{name} must not be negative.")
        if not 0 <= self.seed < 2**63:
            raise MultiboxError(f"--seed must be from 0 to 2**63 - 1, not {self.seed}.")
        check_unit_interval("--mosaic", self.mosaic)
        if self.resume and self.out is None:
            raise MultiboxError("--resume requires the run directory as --out.")
        if not all(isinstance(callback, Callback) for callback in self.callbacks):
            raise MultiboxError("Each of the callbacks must be a multibox.Callback.")

    @property
    def base_recipe(self) -> RecipeName:
        return _split_recipe(self.recipe)[0]

    @property
    def recipe_overrides(self) -> dict[str, Any]:
        """The recipe fields that the user set. A `Recipe` sets all of them."""
        return _split_recipe(self.recipe)[1]

    @property
    def recipe_description(self) -> str:
        if isinstance(self.recipe, Recipe):
            return "custom"
        return self.base_recipe + (" with overrides" if self.recipe_overrides else "")

    @property
    def flip_mode(self) -> FlipOption:
        """The requested flip augmentation. The published recipes always flip."""
        return self.flip or ("auto" if self.base_recipe == "fast" else "horizontal")

    @property
    def activation(self) -> Activation:
        """The requested score activation. Sigmoid also enables the data-dependent defaults."""
        default = "sigmoid" if self.base_recipe == "fast" else "softmax"
        return self.recipe_overrides.get("activation", default)


def load_options(arguments: Mapping[str, Any]) -> TrainOptions:
    """Merge the `arguments` that are not `None` over the config file and the run to resume."""
    values = _parse_options(arguments)
    if "config" in values:
        config = _read_options_file(Path(values["config"]))
        if values.keys() & {"minutes", "epochs"}:  # either one replaces the file's run length
            config = {name: config[name] for name in config.keys() - {"minutes", "epochs"}}
        values = _merge_options(config, values)
    options = TrainOptions(**values)
    if not options.resume:
        return options
    run = Run(Path(values["out"]))
    if not run.settings.is_file():
        raise MultiboxError(f"{run.folder} contains no run to resume.")
    saved = _read_options_file(run.settings)
    _check_unchanged(run, saved, values)
    values.pop("recipe", None)  # it may repeat only some of the saved fields
    return TrainOptions(**_merge_options(saved, values))


def save_settings(run: Run, options: TrainOptions) -> None:
    """Write the options that determine the trained model to the run's `settings.json`."""
    write_json(run.settings, collect_settings(options), overwrite=True)


def collect_settings(options: TrainOptions) -> dict[str, Any]:
    """Return the options that determine the trained model, by name."""
    options = replace(options, reading=options.reading or Reading())
    names = (field.name for field in fields(options) if field.name not in _TRANSIENT_OPTIONS)
    return {name: getattr(options, name) for name in names}


def _read_options_file(path: Path) -> dict[str, Any]:
    """Read a file whose keys may be spelled as CLI options, with `Reading` fields at top level."""
    language = {".json": "json", ".toml": "toml"}.get(path.suffix.lower(), "yaml")
    text = read_text(path, MAX_YAML_BYTES)
    if language == "yaml":
        check_yaml(path, text)
    try:
        content = getattr(msgspec, language).decode(text, type=dict[str, Any])
        values = {name.replace("-", "_"): value for name, value in content.items()}
        if "lr" in values:
            values["rate"] = values.pop("lr")
        if reading := {f.name: values.pop(f.name) for f in fields(Reading) if f.name in values}:
            values["reading"] = reading
        values = _parse_options(values)
    except msgspec.ValidationError as error:
        raise MultiboxError(f"{path}: not a mapping of options to values ({error}).") from error
    except (msgspec.DecodeError, ValueError) as error:
        raise MultiboxError(f"{path}: invalid {language.upper()} ({error}).") from error
    except RecursionError as error:
        raise MultiboxError(f"{path}: is nested too deeply.") from error
    except MultiboxError as error:
        raise MultiboxError(f"{path}: {error}") from error
    return migrate_settings(values) if path == Run(path.parent).settings else values


def _parse_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Type-check each option and convert it to a canonical form. `None` means not specified."""
    hints = get_type_hints(TrainOptions)
    parsed = {}
    for name, value in values.items():
        if name not in hints:
            raise make_unknown_name_error("option", name, hints)
        if value is not None:
            try:
                parsed[name] = _parse_option(name, value, hints[name])
            except (msgspec.ValidationError, TypeError) as error:
                raise MultiboxError(f"Invalid option: {error} for {name}.") from error
    return parsed


def _parse_option(name: str, value: Any, hint: Any) -> Any:
    match name:
        case "size":
            return "{}x{}".format(*parse_size(value))
        case "data":
            return tuple(map(str, resolve_data_paths(value)))
        case "rename":
            return parse_renames(msgspec.convert(value, str | list[str] | dict[str, str]))
        case "freeze" | "classes":
            return msgspec.convert([value] if isinstance(value, str) else value, tuple[str, ...])
        case "callbacks":
            return tuple(value)
        case "weights" | "out" | "config":
            return str(Path(value))
        case "recipe":
            return _parse_recipe(value)
        case "reading":
            return _parse_dataclass(name, msgspec.to_builtins(value, enc_hook=str), Reading)
    return msgspec.convert(value, hint, strict=False)  # not strict: YAML reads 1e-3 as a string


def _parse_recipe(value: Any) -> RecipeName | Recipe | dict[str, Any]:
    """Return a recipe name, a `Recipe` if every field is set, or else a mapping of overrides."""
    base, overrides = _split_recipe(value)
    base = msgspec.convert(base, RecipeName)
    recipe = _parse_dataclass("recipe", overrides, Recipe)
    if len(overrides) == len(fields(Recipe)):
        return recipe
    overrides = {name: getattr(recipe, name) for name in overrides}
    return {"base": base, **overrides} if overrides else base


def _split_recipe(recipe: Any) -> tuple[RecipeName, dict[str, Any]]:
    """Split the `recipe` option into the name of the base recipe and the field overrides."""
    if not isinstance(recipe, Recipe | Mapping):
        return recipe, {}
    overrides = asdict(recipe) if isinstance(recipe, Recipe) else dict(recipe)
    return overrides.pop("base", "fast"), overrides


def _parse_dataclass[T](name: str, value: Any, cls: type[T]) -> T:
    """Convert a mapping to `cls`, rejecting the unknown keys that msgspec would ignore."""
    known = get_type_hints(cls)
    if isinstance(value, dict) and (unknown := value.keys() - known.keys()):
        raise make_unknown_name_error(f"field of {name}", str(min(unknown)), known)
    return msgspec.convert(value, cls, strict=False, dec_hook=lambda _, text: Path(text))


def _merge_options(defaults: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Merge `values` over `defaults`, field by field for `reading` and `variant`."""
    merged, shared = defaults | values, defaults.keys() & values.keys()
    if "reading" in shared:
        changes = _get_non_default_fields(values["reading"])
        merged["reading"] = replace(defaults["reading"], **changes)
    if "variant" in shared:
        merged["variant"] = defaults["variant"] | values["variant"]
    return merged


def _get_non_default_fields(reading: Reading) -> dict[str, Any]:
    defaults = asdict(Reading())
    return {name: value for name, value in asdict(reading).items() if value != defaults[name]}


def _check_unchanged(run: Run, saved: dict[str, Any], requested: dict[str, Any]) -> None:
    """Raise if a `requested` option differs from the run's. Options may be omitted or repeated."""
    ignored = {*_TRANSIENT_OPTIONS, *_MUTABLE_READING_OPTIONS}
    if not has_reading_options(saved):
        ignored |= {field.name for field in fields(Reading)}
    original = _flatten_options(saved)
    for name, value in _flatten_options(requested).items():
        if name not in ignored and value != original.get(name):
            raise MultiboxError(
                f"{run.folder} was not started with --{name.replace('_', '-')} {value}, and "
                f"--resume cannot change options. To fine-tune it, use --weights {run.folder}."
            )


def _flatten_options(values: dict[str, Any]) -> dict[str, Any]:
    """Expand nested options into single values, as the command line names them."""
    flat = dict(values)
    # The command line passes variant values as strings.
    flat |= {f"variant.{k}": str(value).lower() for k, value in flat.pop("variant", {}).items()}
    flat |= _get_non_default_fields(flat.pop("reading", Reading()))
    if "recipe" in flat:
        flat["recipe"], overrides = _split_recipe(flat["recipe"])
        flat |= {f"recipe.{name}": value for name, value in overrides.items()}
    return flat
