import shutil

import pytest

from multibox import MultiboxError
from multibox.data.loading import load_dataset
from multibox.training.data.image_cache import ImageCache


def test_disk_overflow_decodes_once_and_leaves_no_file(shapes, tmp_path):
    samples = load_dataset(shutil.copytree(shapes, tmp_path / "data")).samples
    (directory := tmp_path / "run").mkdir()
    on_disk = ImageCache(samples, (32, 32), max_bytes=100, overflow_directory=directory)
    uncached = ImageCache(samples, (32, 32), max_bytes=100)
    expected = uncached[5].pixels
    assert on_disk[5].pixels.shape == expected.shape == (56, 56, 3)
    samples[5].path.unlink()
    assert (on_disk[5].pixels == expected).all()
    with pytest.raises(MultiboxError):
        uncached[5]
    del on_disk
    assert not any(directory.iterdir())
