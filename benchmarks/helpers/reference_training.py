"""Train torchvision's SSD300 and SSDLite with the setup of its reference scripts."""

from functools import partial
from itertools import chain, repeat
from unittest.mock import patch

import timm
import torch
from helpers.baselines import read_tensor
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.models import detection, mobilenet_v3_large
from torchvision.transforms import v2

from multibox.detections import Detections
from multibox.models.backbones.pretrained import create_pretrained_model

TIMM_BACKBONE = "mobilenetv3_large_100.ra_in1k"


class AugmentedDataset(Dataset):
    def __init__(self, samples, arch):
        self.samples = samples
        ssd300_transforms = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(fill=[123, 117, 104])]
        self.transform = v2.Compose(
            [
                *(ssd300_transforms if arch == "ssd300" else []),
                v2.RandomIoUCrop(),
                v2.RandomHorizontalFlip(),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.SanitizeBoundingBoxes(),
                v2.ToPureTensor(),
            ]
        )

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        boxes = tv_tensors.BoundingBoxes(
            sample.boxes, dtype=torch.float32, format="XYXY", canvas_size=sample.size[::-1]
        )
        target = {"boxes": boxes, "labels": torch.tensor(sample.labels + 1)}
        return self.transform(Image.open(sample.path).convert("RGB"), target)


def build_model(arch, classes):
    build = detection.ssd300_vgg16 if arch == "ssd300" else detection.ssdlite320_mobilenet_v3_large
    return build(weights_backbone=None, num_classes=1 + len(classes))


def iter_training_steps(
    dataset, arch, device, batch_size, workers, autocast, model=None, learning_rate=1e-4
):
    """Train indefinitely, yielding the optimizer after each step."""
    model = (model or build_model(arch, dataset.classes)).to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9, weight_decay=4e-5)
    loader = DataLoader(
        AugmentedDataset(dataset.split("trainval"), arch),
        batch_size,
        shuffle=True,
        drop_last=True,
        collate_fn=list,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    for pairs in chain.from_iterable(repeat(loader)):
        images = [image.to(device) for image, _ in pairs]
        targets = [{key: value.to(device) for key, value in target.items()} for _, target in pairs]
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # the reference script synchronizes to log the loss at every step
        yield optimizer


def build_pretrained_ssdlite(classes):
    """Build torchvision's SSDLite with timm's ImageNet weights in the backbone."""
    backbone = mobilenet_v3_large(norm_layer=partial(torch.nn.BatchNorm2d, eps=1e-3, momentum=0.03))
    source = timm.create_model(TIMM_BACKBONE)
    source.load_state_dict(create_pretrained_model(TIMM_BACKBONE).state_dict())
    weights = [*source.state_dict().values()]
    backbone.features.load_state_dict(
        dict(zip(backbone.features.state_dict(), weights, strict=False))
    )
    with patch.object(detection.ssdlite, "mobilenet_v3_large", lambda **_: backbone):
        return detection.ssdlite320_mobilenet_v3_large(num_classes=1 + len(classes))


@torch.inference_mode()
def predict_with_model(model, samples, classes):
    model.eval()
    outputs = [model([read_tensor(sample.path)])[0] for sample in samples]
    model.train()
    return [
        Detections(
            output["boxes"].numpy(),
            output["scores"].numpy(),
            output["labels"].numpy() - 1,
            classes,
            sample.size,
        )
        for output, sample in zip(outputs, samples, strict=True)
    ]
