import struct
import zlib
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from multibox.images import transforms
from multibox.images.decode import from_array, from_pillow, read_header, read_image
from multibox.images.inputs import generate_test_image
from multibox.utils.errors import MultiboxError

PIXELS = generate_test_image((64, 40))


def save_image(path, image=None, **options):
    (image or Image.fromarray(PIXELS)).save(path, **options)
    return path


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    path = save_image(tmp_path / f"a{suffix}", exif=make_exif(orientation))
    with path.open("rb") as file:
        upright = ImageOps.exif_transpose(Image.open(file))
    size = (40, 64) if orientation > 4 else (64, 40)
    assert read_header(path) == (size, (64, 40), orientation)
    with Image.open(path) as image:
        for decoded in (read_image(path), from_pillow(image), from_pillow(upright)):
            assert decoded.size == size
            np.testing.assert_array_equal(decoded.pixels, upright)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", ".jpg"),
        ("CMYK", ".jpg"),
        ("CMYK", ".tif"),
        ("P", ".png"),
        ("1", ".bmp"),
        ("LA", ".png"),
    ],
)
def test_every_mode_is_converted_to_rgb(tmp_path, mode, suffix):
    path = save_image(tmp_path / f"a{suffix}", Image.fromarray(PIXELS).convert(mode))
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path).pixels, image.convert("RGB"))


def test_transparency_is_composited_over_white(tmp_path):
    rgba = np.dstack([PIXELS, np.full((40, 64), 255, np.uint8)])
    rgba[:10, :, 3] = 0
    pixels = read_image(save_image(tmp_path / "a.png", Image.fromarray(rgba))).pixels
    assert (pixels[:10] == 255).all()
    np.testing.assert_array_equal(pixels[10:], PIXELS[10:])


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("factor", [1, 4, 16, 257])
@pytest.mark.parametrize("channels", [[0], [0, 1, 2]])
def test_16_bit_image_matches_its_8_bit_source(tmp_path, suffix, factor, channels):
    pixels_8_bit = PIXELS[..., channels]
    cv2.imwrite(
        str(path := tmp_path / f"a{suffix}"), pixels_8_bit[..., ::-1].astype(np.uint16) * factor
    )
    np.testing.assert_array_equal(
        read_image(path).pixels, np.broadcast_to(pixels_8_bit, PIXELS.shape)
    )


@pytest.mark.filterwarnings("ignore:Truncated File Read", "ignore:Corrupt EXIF data")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".webp", ".tif", ".avif"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.7])
def test_truncated_file_error_names_the_file(tmp_path, suffix, fraction):
    content = save_image(path := tmp_path / f"truncated{suffix}").read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    for at_least in (None, (1, 1)):
        with pytest.raises(MultiboxError, match=f"truncated{suffix}: not a readable image"):
            read_image(path, at_least)


def test_truncated_jpeg_with_end_marker_is_rejected(tmp_path):
    content = save_image(path := tmp_path / "a.jpg").read_bytes()
    path.write_bytes(content[:-150] + content[-2:])
    with pytest.raises(MultiboxError, match="truncated"):
        read_image(path)


def test_file_name_and_padding_bytes_do_not_affect_decoding(tmp_path):
    content = save_image(clean_path := tmp_path / "a.jpg").read_bytes()
    variants = {
        "猫 #1.png": content,
        "trailing.JPG": content + b"more",
        "padded.jpg": content[:-2] + b"sixteen odd byte" + content[-2:],
    }
    for name, variant in variants.items():
        (tmp_path / name).write_bytes(variant)
        np.testing.assert_array_equal(read_image(tmp_path / name)[0], read_image(clean_path)[0])


def test_large_jpeg_is_downscaled_to_no_less_than_min_size(tmp_path):
    path = save_image(
        tmp_path / "a.jpg", Image.fromarray(generate_test_image((801, 403))), exif=make_exif(6)
    )
    image = read_image(path, min_size=(90, 150))
    assert (image.size, image.pixels.shape) == ((403, 801), (201, 101, 3))
    assert read_image(path, min_size=(250, 250)).pixels.shape == (801, 403, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 90_000])
def test_pixel_limit_is_checked_from_the_header(tmp_path, side):
    png = save_image(path := tmp_path / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(MultiboxError, match=r"huge\.png: over the limit of 250,000,000 pixels"):
        read_image(path)


@pytest.mark.parametrize(
    "array", [PIXELS / 255, PIXELS.transpose(2, 0, 1), PIXELS[..., 0], PIXELS[:0], PIXELS[None]]
)
def test_array_with_wrong_shape_or_dtype_is_rejected(array):
    with pytest.raises(MultiboxError, match="RGB uint8 of shape"):
        from_array(array)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_bytes_and_path_decode_identically(tmp_path, suffix):
    path = save_image(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(read_image(path.read_bytes()).pixels, read_image(path).pixels)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif"])
def test_pillow_pixel_limit_is_bypassed_and_restored(tmp_path, monkeypatch, suffix):
    path = save_image(tmp_path / f"a{suffix}", exif=make_exif(3))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(path).size == (64, 40)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_memory_error_names_the_file(tmp_path, monkeypatch):
    path = save_image(tmp_path / "a.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", Mock(side_effect=MemoryError))
    with pytest.raises(MultiboxError, match=r"a\.png: there is not enough memory"):
        read_image(path)


def test_format_outside_the_allowlist_is_rejected(tmp_path):
    path = save_image(tmp_path / "a.pcx").rename(tmp_path / "a.png")
    with pytest.raises(MultiboxError, match="none of JPEG, PNG"):
        read_image(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_strip_size_does_not_affect_decoding(tmp_path, monkeypatch, dtype):
    bgra = np.dstack([PIXELS, PIXELS[..., 0]]).astype(dtype) * (np.iinfo(dtype).max // 255)
    cv2.imwrite(str(path := tmp_path / "a.png"), bgra)
    opacity = PIXELS[..., :1] / 255
    expected = (PIXELS[..., ::-1] * opacity + 255 * (1 - opacity)).round()
    for strip_pixels in (1, 3 * 64, 10**6):
        monkeypatch.setattr(transforms, "STRIP_PIXELS", strip_pixels)
        np.testing.assert_array_equal(read_image(path).pixels, expected)
