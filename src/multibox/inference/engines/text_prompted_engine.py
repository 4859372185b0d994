"""The engine for open-vocabulary detectors, OWLv2 and Grounding DINO, whose classes are text."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

from multibox.images.transforms import resize_image
from multibox.inference.engines.transformers_engine import TransformersEngine
from multibox.models.config import ModelCard
from multibox.utils.errors import MultiboxError

OWL_MODEL_TYPES = ("owlv2", "owlvit")
GROUNDING_MODEL_TYPES = ("grounding-dino", "mm-grounding-dino")

# OWLv2's processor pads and blurs in float32 at full resolution, which takes gigabytes for a
# panorama. Images are first downscaled to at most this multiple of the input size.
_MAX_OVERSAMPLING = 2


class PromptBatch(NamedTuple):
    """The prompts of one forward pass."""

    inputs: dict[str, Tensor]  # token ids and masks, (sequences, tokens), for one image
    columns: dict[int, slice]  # class index -> its range in the last axis of the logits


def encode_prompts(classes: Sequence[str], tokenizer: Any, config: Any) -> list[PromptBatch]:
    """Tokenize the class names for the model with `config`. Underscores count as spaces."""
    if config.model_type in OWL_MODEL_TYPES:
        return [_encode_queries(classes, tokenizer, config.text_config.max_position_embeddings)]
    return list(_encode_captions(classes, tokenizer, config.max_text_len))


def _encode_queries(classes: Sequence[str], tokenizer: Any, max_length: int) -> PromptBatch:
    """OWL encodes each prompt as a separate sequence, and outputs one logit for each."""
    prompts = [name.replace("_", " ") for name in classes]
    for name, token_ids in zip(classes, tokenizer(prompts).input_ids, strict=True):
        _check_token_count(name, len(token_ids), max_length)
    inputs = tokenizer(prompts, padding="max_length", max_length=max_length, return_tensors="pt")
    return PromptBatch(
        {key: inputs[key] for key in ("input_ids", "attention_mask")},
        {label: slice(label, label + 1) for label in range(len(classes))},
    )


def _encode_captions(
    classes: Sequence[str], tokenizer: Any, max_length: int
) -> Iterator[PromptBatch]:
    """Grounding DINO encodes one caption, `[CLS] cat . dog . [SEP]`, and outputs a logit per token.

    The model would truncate a caption at `max_length`, so further classes start another one.
    """
    period_id = tokenizer.convert_tokens_to_ids(".")
    caption: list[int] = [tokenizer.cls_token_id]
    columns: dict[int, slice] = {}

    def finish_caption() -> PromptBatch:
        return PromptBatch(
            {"input_ids": torch.tensor([[*caption, tokenizer.sep_token_id]])}, columns
        )

    for label, name in enumerate(classes):
        prompt = re.sub(r"[_.?]", " ", name.lower())  # `.` and `?` would end the phrase
        token_ids = tokenizer(prompt, add_special_tokens=False).input_ids
        if not token_ids or tokenizer.unk_token_id in token_ids:
            raise MultiboxError(
                f"The class {name!r} is not in the model's vocabulary. Use English."
            )
        _check_token_count(name, len(token_ids) + 3, max_length)
        if len(caption) + len(token_ids) + 2 > max_length:
            yield finish_caption()
            caption, columns = [tokenizer.cls_token_id], {}
        columns[label] = slice(len(caption), len(caption) + len(token_ids))
        caption += [*token_ids, period_id]
    yield finish_caption()


def _check_token_count(name: str, token_count: int, max_length: int) -> None:
    if token_count > max_length:
        raise MultiboxError(
            f"The class {name!r} is too long for a prompt: {token_count} tokens, "
            f"and the model's limit is {max_length}."
        )


class TextPromptedEngine(TransformersEngine):
    """Detects `card.classes`, which `prompts` encodes. Each box gets its highest-scoring class."""

    def __init__(
        self,
        network: torch.nn.Module,
        processor: Any,
        card: ModelCard,
        prompts: list[PromptBatch],
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__(network, processor, card, dict(enumerate(card.classes)), device, precision)
        self._prompts = prompts

    @torch.inference_mode()
    def _detect_batch(self, pixels: np.ndarray) -> list[list[np.ndarray]]:
        height, width = pixels.shape[1:3]
        is_padded_to_square = self.card.arch == "owlv2" and self._processor.do_pad
        scale = _MAX_OVERSAMPLING * max(self.card.size) / max(width, height)
        if is_padded_to_square and scale < 1:
            size = max(1, round(width * scale)), max(1, round(height * scale))
            pixels = np.stack([resize_image(image, size, antialias=True) for image in pixels])
            width, height = size
        inputs = self._preprocess_images(pixels)
        if self.card.arch in OWL_MODEL_TYPES:
            inputs["interpolate_pos_encoding"] = True  # has no effect at the native size
        results = [self._detect_prompts(inputs, batch) for batch in self._prompts]
        boxes, scores, labels = (torch.cat(parts, 1).cpu() for parts in zip(*results, strict=True))
        boxes *= torch.tensor(self.card.size * 2)
        if is_padded_to_square:
            boxes *= max(width, height) / torch.tensor((width, height) * 2)
        return [[boxes[i].numpy(), scores[i].numpy(), labels[i].numpy()] for i in range(len(boxes))]

    def _detect_prompts(self, inputs: dict[str, Any], batch: PromptBatch) -> tuple[Tensor, ...]:
        """Return normalized corner boxes (N, K, 4), scores (N, K) and class indices (N, K)."""
        image_count = len(inputs["pixel_values"])
        text = {
            key: ids.repeat(image_count, 1).to(self.device) for key, ids in batch.inputs.items()
        }
        outputs = self._run_network(inputs | text)
        logits = [outputs.logits[..., columns].amax(-1) for columns in batch.columns.values()]
        best_logits, indices = torch.stack(logits, -1).max(-1)
        labels = torch.tensor(list(batch.columns), device=self.device)[indices]
        return box_convert(outputs.pred_boxes, "cxcywh", "xyxy"), best_logits.sigmoid(), labels
