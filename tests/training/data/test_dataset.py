import pytest
import torch

from multibox import DetectionDataset, MultiboxError, collate


def test_items_are_augmented_from_the_torch_seed_and_collate(shapes):
    dataset = DetectionDataset.from_folder(shapes, "96x64")
    torch.manual_seed(0)
    items = [dataset[3], dataset[3]]
    torch.manual_seed(0)
    assert dataset[3].pixels.equal(items[0].pixels)
    pixels, targets = collate(items)
    assert (pixels.shape, pixels.dtype) == ((2, 64, 96, 3), torch.uint8)
    assert not pixels[0].equal(pixels[1])
    assert targets.boxes[targets.pictures == 1].equal(items[1].boxes)


def test_test_split_is_rejected(shapes):
    with pytest.raises(MultiboxError, match="never trained on"):
        DetectionDataset.from_folder(shapes, split="test")
