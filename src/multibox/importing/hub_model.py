"""Detectors from the Hugging Face hub, named `hf:OWNER/NAME` and run by transformers.

Only JSON configuration and safetensors weights are read. A repository's code is never run.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
from transformers.utils import logging as hf_logging

from multibox.boxes.ops import Size
from multibox.importing.labels import COCO_CLASSES_BY_ID, UNUSED
from multibox.inference.engines.text_prompted_engine import (
    GROUNDING_MODEL_TYPES,
    OWL_MODEL_TYPES,
    TextPromptedEngine,
    encode_prompts,
)
from multibox.inference.engines.transformers_engine import TransformersEngine
from multibox.models.config import ModelCard, Priors, Suppression
from multibox.models.hub import HUB_PREFIX, override_hub_settings
from multibox.models.hub_repository import Repository
from multibox.utils.class_names import Classes, parse_class_name
from multibox.utils.errors import MultiboxError, summarize_error
from multibox.utils.options import DEFAULT_SCORE

# These have a softmax with a "no object" class, whose scores are higher than a sigmoid's.
_SOFTMAX_MODEL_TYPES = ("detr", "table-transformer", "yolos")
_PROMPTED_MODEL_TYPES = (*OWL_MODEL_TYPES, *GROUNDING_MODEL_TYPES)
_SCORE_THRESHOLDS = {  # the defaults of transformers' pipelines and processors
    **dict.fromkeys(_SOFTMAX_MODEL_TYPES, 0.9),
    **dict.fromkeys(OWL_MODEL_TYPES, 0.1),
    **dict.fromkeys(GROUNDING_MODEL_TYPES, 0.25),
}
# Training matches one query to each object, so there are no duplicates to suppress.
_NO_NMS = Suppression(iou=1.0, top_k=None, max_detections=300)
# OWL predicts a box for each image patch, and neighboring patches can report the same object.
_OWL_NMS = Suppression(max_detections=300)

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt")
_TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


class HubModel:
    """A hub detector. The constructor fetches its configuration, and `open_engine` its weights.

    `size` replaces the input size of its image processor. The `card` of a text-prompted model has
    no classes, because they are an argument of `open_engine`.
    """

    def __init__(self, repository: Repository, size: Size | None = None) -> None:
        self._repository, self._size, name = repository, size, repository.name
        config = repository.read_config()
        _check_is_detector(name, config)
        config = _inline_backbone_config(config)
        if not any(map(repository.read_config, _PROCESSOR_FILES)):
            raise MultiboxError(f"{name}: has no {_PROCESSOR_FILES[0]} for image preprocessing.")
        with _isolate_transformers(name):
            self._config = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config)
            self._processor = self._load_processor()
            if size:
                self._processor = self._load_processor(**self._get_resize_options(size))
        self._is_prompted = self._config.model_type in _PROMPTED_MODEL_TYPES
        self._names = {} if self._is_prompted else _get_class_names(self._config.id2label or {})
        self.card = self._create_card()

    def open_engine(
        self, device: str, precision: str, classes: Classes | None = None
    ) -> TransformersEngine:
        """Only a text-prompted model uses `classes`."""
        if self._is_prompted:
            card = replace(self.card, classes=self._parse_classes(classes))
            prompts = encode_prompts(card.classes, self._load_tokenizer(), self._config)
            engine: TransformersEngine = TextPromptedEngine(
                self._load_network(), self._processor, card, prompts, device, precision
            )
        else:
            engine = TransformersEngine(
                self._load_network(), self._processor, self.card, self._names, device, precision
            )
        if self._size:  # configurations do not state which sizes a model supports
            width, height = self._size
            with _isolate_transformers(self._repository.name, f"run it at {width}x{height}"):
                engine.run(np.zeros((1, height, width, 3), np.uint8))
        return engine

    def _parse_classes(self, classes: Classes | None) -> tuple[str, ...]:
        if not classes:
            raise MultiboxError(
                f"{self._repository.name} is a text-prompted detector. Name the objects to detect: "
                '--classes helmet "safety vest", or `multibox.load(model, classes=[...])`.'
            )
        names = [classes] if isinstance(classes, str) else classes
        return tuple(dict.fromkeys(parse_class_name(name, "--classes") for name in names))

    def _load_processor(self, **options: Any) -> Any:
        return transformers.AutoImageProcessor.from_pretrained(
            self._repository.directory, trust_remote_code=False, **options
        )

    def _load_tokenizer(self) -> Any:
        repository = self._repository
        filenames = {filename for filename in _TOKENIZER_FILES if repository.fetch_file(filename)}
        if filenames.isdisjoint(_VOCABULARY_FILES):  # transformers would use an empty vocabulary
            raise MultiboxError(f"{repository.name}: has no {_VOCABULARY_FILES[0]} for prompts.")
        with _isolate_transformers(repository.name):
            return transformers.AutoTokenizer.from_pretrained(
                repository.directory, config=self._config, trust_remote_code=False
            )

    def _load_network(self) -> torch.nn.Module:
        name = self._repository.name
        self._repository.fetch_weights()
        model_classes: Any = (
            transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING
            if self._is_prompted
            else transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING
        )
        with _isolate_transformers(name):
            network, loading_info = model_classes[type(self._config)].from_pretrained(
                self._repository.directory,
                config=self._config,
                dtype=torch.float32,
                use_safetensors=True,
                use_kernels=False,  # kernels are code from the hub
                output_loading_info=True,
            )
        if missing := sorted(loading_info["missing_keys"]):  # transformers left these random
            raise MultiboxError(f"{name}: {len(missing):,} tensors are missing, e.g. {missing[0]}.")
        return network

    def _get_resize_options(self, size: Size) -> dict[str, Any]:
        """Return the processor options for `size`, in the processor's own resize mode."""
        native, (width, height) = self._processor.size or {}, size
        if self._config.model_type in OWL_MODEL_TYPES:
            # Other sizes would run, but with distorted images or displaced boxes.
            patch_size = self._config.vision_config.patch_size
            if width != height or width % patch_size:
                raise MultiboxError(
                    f"{self._repository.name}: --size must be square and a multiple of "
                    f"{patch_size}, not {width}x{height}."
                )
        exact = {"width": width, "height": height}
        options = {"pad_size": exact} if getattr(self._processor, "pad_size", None) else {}
        if native.get("width"):
            return options | {"size": exact}
        if native.get("max_width") or options or width != height:
            return options | {"size": {"max_width": width, "max_height": height}}
        # `size` is the short side, and the limit on the long side scales with it.
        edges = {key: native[key] for key in ("shortest_edge", "longest_edge") if native.get(key)}
        return {"size": {key: edge * width // min(edges.values()) for key, edge in edges.items()}}

    def _create_card(self) -> ModelCard:
        repository, size = self._repository, self._processor.size or {}
        side = size.get("shortest_edge") or size.get("longest_edge") or 800
        model_type = self._config.model_type
        return ModelCard(
            arch=model_type,
            classes=tuple(dict.fromkeys(self._names.values())),
            size=(
                size.get("width") or size.get("max_width") or side,
                size.get("height") or size.get("max_height") or side,
            ),
            priors=Priors(()),
            activation="softmax" if model_type in _SOFTMAX_MODEL_TYPES else "sigmoid",
            suppression=_OWL_NMS if model_type in OWL_MODEL_TYPES else _NO_NMS,
            default_score=_SCORE_THRESHOLDS.get(model_type, DEFAULT_SCORE),
            notes={"commit": repository.revision} if repository.id else {},
            terms=(f"as at huggingface.co/{repository.id}",) if repository.id else (),
            own_resize=True,
        )


def _check_is_detector(name: str, config: dict[str, Any]) -> None:
    model_type, classes = str(config.get("model_type")), config.get("architectures") or []
    has_detector = any(str(class_name).endswith("ForObjectDetection") for class_name in classes)
    if model_type in _PROMPTED_MODEL_TYPES and (has_detector or not classes):
        return
    if model_type in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES and (has_detector or not classes):
        if not _predicts_boxes(model_type):
            raise MultiboxError(
                f"{name}: not an object detector with fixed classes ({model_type} outputs no "
                "class logits and boxes)."
            )
        return
    architecture = classes[0] if classes else config.get("model_type") or config.get("architecture")
    if has_detector and model_type not in transformers.CONFIG_MAPPING:
        raise MultiboxError(
            f"{name}: transformers {transformers.__version__} has no {architecture}, and a "
            "repository's own code is never run. A newer transformers may support it."
        )
    raise MultiboxError(
        f"{name}: not an object detector with fixed classes, OWLv2 or Grounding DINO "
        f"({architecture or 'no model_type'})."
    )


def _predicts_boxes(model_type: str) -> bool:
    """Exclude the text detectors that transformers lists too, which output a probability map."""
    model_class = getattr(transformers, MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES[model_type])
    # Output classes are defined next to their model.
    return any(
        {"logits", "pred_boxes"} <= {field.name for field in fields(value)}
        for value in vars(sys.modules[model_class.__module__]).values()
        if is_dataclass(value)
    )


def _inline_backbone_config(config: dict[str, Any]) -> dict[str, Any]:
    """Replace the backbone name in an older config, which transformers would look up online."""
    backbone, options = config.get("backbone"), config.get("backbone_kwargs") or {}
    if not isinstance(backbone, str) or config.get("backbone_config"):
        return config
    if "/" in backbone:
        backbone_config = Repository(HUB_PREFIX + backbone).read_config()
    elif options:
        backbone_config = {"model_type": "timm_backbone", "backbone": backbone}
    else:
        return config
    return config | {"backbone": None, "backbone_config": backbone_config | options}


def _get_class_names(id2label: dict[Any, str]) -> dict[int, str]:
    """Map output indices to class names, skipping unused COCO ids even if they have names."""
    names = {int(index): str(name) for index, name in sorted(id2label.items())}
    coco = {index: name for index, name in enumerate(COCO_CLASSES_BY_ID, 1) if name != UNUSED}
    if len(names) == len(COCO_CLASSES_BY_ID) + 1 and coco.items() <= names.items():
        return coco
    return {index: name for index, name in names.items() if name != UNUSED}


@contextmanager
def _isolate_transformers(name: str, action: str = "load it") -> Iterator[None]:
    """Run transformers offline, silently and with a forked RNG, and wrap its errors."""
    verbosity, has_progress_bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        with override_hub_settings(HF_HUB_OFFLINE=True), torch.random.fork_rng(devices=[]):
            yield
    except MemoryError, ModuleNotFoundError, MultiboxError:
        raise
    except Exception as error:  # a broken repository can raise any exception
        message = f"{name}: transformers cannot {action} ({summarize_error(error)})."
        raise MultiboxError(message) from error
    finally:
        hf_logging.set_verbosity(verbosity)
        if has_progress_bars:
            hf_logging.enable_progress_bar()
