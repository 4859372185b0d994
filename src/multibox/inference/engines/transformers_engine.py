"""The engine for Hugging Face Transformers detectors, such as DETR, RT-DETR or YOLOS."""

from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from multibox.inference.engines.torch_engine import DTYPES
from multibox.models.config import ModelCard
from multibox.utils.devices import select_device
from multibox.utils.options import select_precision


class TransformersEngine:
    """Delegates resizing, normalization and decoding to the model's own image processor.

    `run` therefore accepts any image size. As for every engine, the boxes are scaled to
    `card.size`. `id_to_name` maps the model's label ids to class names; other ids are ignored.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        processor: Any,
        card: ModelCard,
        id_to_name: dict[int, str],
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        torch_device = select_device(device)
        self.card, self.device = card, str(torch_device)
        # Default to fp32, because an arbitrary model may overflow in half precision.
        self.precision: str = select_precision(precision, ["fp32", "bf16", "fp16"], self.device)
        self.batch_size = 1 if torch_device.type == "cpu" else 4
        self.workers = 2  # one thread decodes while the other runs the network
        self._set_network(network)
        self._processor, self._lock = processor, Lock()
        self._id_to_label = {key: card.classes.index(name) for key, name in id_to_name.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Store the network as its class, config and weights: its hooks cannot be pickled."""
        network = type(self._network), self._network.config, self._network.state_dict()
        return vars(self) | {"_network": network, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        network_class, config, weights = state["_network"]
        with torch.random.fork_rng(devices=[]):
            network = network_class(config)
        network.load_state_dict(weights)
        vars(self).update(state, _lock=Lock())
        self._set_network(network)

    def _set_network(self, network: torch.nn.Module) -> None:
        self._network = network.eval().requires_grad_(False)
        self._network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def optimize_for_throughput(self) -> Self:
        return self

    def run(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            results = self._detect_batch(pixels)
        box_count = max(1, *(len(scores) for _, scores, _ in results))
        all_boxes = np.zeros((len(pixels), box_count, 4), np.float32)
        all_scores = np.zeros((len(pixels), box_count, len(self.card.classes)), np.float32)
        for index, (boxes, scores, label_ids) in enumerate(results):
            labels = np.array([self._id_to_label.get(key, -1) for key in label_ids.tolist()], int)
            is_in_image = (boxes[:, :2] < self.card.size).all(1)  # and not only in the padding
            rows = np.flatnonzero((labels >= 0) & is_in_image)
            all_boxes[index, rows] = boxes[rows]
            all_scores[index, rows, labels[rows]] = scores[rows]
        return all_boxes, all_scores

    @torch.inference_mode()
    def _detect_batch(self, pixels: np.ndarray) -> list[list[np.ndarray]]:
        """Return the boxes (K, 4), scores (K,) and label ids (K,) of each image."""
        inputs = self._preprocess_images(pixels)
        outputs = self._run_network(inputs)
        results = self._processor.post_process_object_detection(
            outputs,
            threshold=0.0,
            target_sizes=[self._get_target_size(inputs.get("pixel_mask"))] * len(pixels),
        )
        keys = ("boxes", "scores", "labels")
        return [[result[key].cpu().numpy() for key in keys] for result in results]

    def _preprocess_images(self, pixels: np.ndarray) -> dict[str, Any]:
        inputs = self._processor(
            images=[torch.tensor(image).permute(2, 0, 1) for image in pixels],
            input_data_format="channels_first",  # auto-detection fails for a height of 1 or 3
            return_tensors="pt",
        )
        return dict(inputs.to(self.device))

    def _run_network(self, inputs: dict[str, Any]) -> Any:
        """Return the model's outputs, with `logits` and `pred_boxes` in float32."""
        device_type, dtype = torch.device(self.device).type, DTYPES[self.precision]
        with torch.autocast(device_type, dtype, enabled=dtype != torch.float32):
            outputs = self._network(**inputs)
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        return outputs

    def _get_target_size(self, mask: Tensor | None) -> tuple[float, float]:
        """Return the (height, width) that scales the normalized boxes, including any padding."""
        width, height = self.card.size
        if mask is None:
            return height, width
        valid_height, valid_width = mask[0, :, 0].float().mean(), mask[0, 0].float().mean()
        return height / valid_height.item(), width / valid_width.item()
