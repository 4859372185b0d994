import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import tifffile
from PIL import Image

from multibox.images import decode
from multibox.images.decode import (
    count_pages,
    estimate_decode_bytes,
    from_pillow,
    read_header,
    read_image,
)
from multibox.images.inputs import generate_test_image
from multibox.images.video.base import TruncatedVideoError
from multibox.images.video.reader import open_video
from multibox.utils.errors import MultiboxError

PIXELS = generate_test_image((70, 40))
INFRARED = np.full((40, 70), 25, np.uint8)
PAGES = np.stack([generate_test_image((70, 40), seed) for seed in range(3)])
FACTORS = {"u1": 1, "u2": 16, ">u2": 16, "i2": 16, "u4": 16, "f4": 1 / 255, "f8": 16}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "_logged_warnings", set())
    return tmp_path / "a.tif"


def write_bands(path, bands, dtype="u2", photometric="rgb", planarconfig="contig", **options):
    values = (np.dstack(bands).astype(float) * FACTORS[dtype]).astype(dtype)
    values = values.transpose(2, 0, 1) if planarconfig == "separate" else values
    tifffile.imwrite(path, values, photometric=photometric, planarconfig=planarconfig, **options)
    return path


def read_frames(path, stride=1, **options):
    with closing(open_video(path, **options)) as video:
        return {frame.index: frame.get_pixels() for frame in video.read_frames(stride)}


@pytest.mark.parametrize("dtype", FACTORS)
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_extra_bands_are_ignored(path, caplog, dtype, photometric, planarconfig):
    extrasamples = ["unspecified"] * (2 if photometric == "rgb" else 4)
    bands = [PIXELS, INFRARED, INFRARED]
    write_bands(path, bands, dtype, photometric, planarconfig, extrasamples=extrasamples)
    assert read_header(path).size == (70, 40)
    for source in (path, path.read_bytes()):
        np.testing.assert_array_equal(read_image(source).pixels, PIXELS)
    assert caplog.text.count("of 5 bands, only these are used: 1, 2, 3") == 1


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
        {"compression": "zstd", "tile": (16, 32), "planarconfig": "separate"},
        {"compression": "packbits", "bigtiff": True},
        {"compression": "lerc"},
    ],
)
def test_storage_options_do_not_affect_the_pixels(path, dtype, options):
    np.testing.assert_array_equal(
        read_image(write_bands(path, [PIXELS], dtype, **options))[0], PIXELS
    )


@pytest.mark.parametrize("extrasample", ["unspecified", "unassalpha"])
def test_12_bit_fourth_band_is_never_alpha(path, extrasample):
    write_bands(path, [PIXELS, INFRARED], extrasamples=[extrasample])
    with Image.open(path) as image:
        for decoded in (read_image(path), from_pillow(image)):
            np.testing.assert_array_equal(decoded.pixels, PIXELS)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("extrasample", ["unassalpha", "assocalpha"])
def test_alpha_is_composited_over_white(path, dtype, extrasample):
    opacity = np.tile(np.linspace(0, 1, 70)[:, None], (40, 1, 1))
    color = PIXELS / 255 * (opacity if extrasample == "assocalpha" else 1)
    values = (np.dstack([color, opacity]) * np.iinfo(dtype).max).round().astype(dtype)
    tifffile.imwrite(path, values, photometric="rgb", extrasamples=[extrasample])
    expected = PIXELS * opacity + 255 * (1 - opacity)
    np.testing.assert_allclose(read_image(path).pixels, expected, atol=2.5)


def test_gdal_band_roles_select_the_color_bands(path):
    items = "".join(
        f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{name}</Item>'
        for band, name in enumerate(["NIR", "Blue", "Green", "Red"])
    )
    tag = 42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>", True
    write_bands(path, [INFRARED, PIXELS[..., ::-1]], photometric="minisblack", extratags=[tag])
    np.testing.assert_array_equal(read_image(path).pixels, PIXELS)


def test_first_of_two_bands_is_gray(path):
    write_bands(path, [PIXELS[..., 0], INFRARED], photometric="minisblack")
    np.testing.assert_array_equal(read_image(path).pixels, PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_min_is_white_is_inverted(path, dtype):
    gray = PIXELS[..., 0].astype(dtype) * (np.iinfo(dtype).max // 255)
    tifffile.imwrite(path, ~gray, photometric="miniswhite")
    np.testing.assert_array_equal(read_image(path).pixels, PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", "tiff_lzw"), ("RGB", "jpeg"), ("P", "raw"), ("CMYK", "raw"), ("1", "group4")],
)
def test_every_page_is_a_frame(path, mode, compression):
    first, *others = (Image.fromarray(page).convert(mode) for page in PAGES)
    first.save(path, save_all=True, append_images=others, compression=compression)
    assert count_pages(path) == 3
    frames = read_frames(path, stride=2)
    assert list(frames) == [0, 2]
    with Image.open(path) as image:
        for index, pixels in frames.items():
            image.seek(index)
            np.testing.assert_array_equal(pixels, image.convert("RGB"))


def test_pages_use_the_intensity_range(path):
    tifffile.imwrite(path, PAGES[..., 0].astype(np.uint16) + 30_000, photometric="minisblack")
    frames = read_frames(path, deep_pixels=(30_000, 30_255))
    np.testing.assert_array_equal(list(frames.values()), PAGES[..., [0, 0, 0]])


def test_reading_only_the_first_page_is_reported(path, caplog):
    tifffile.imwrite(path, PAGES, photometric="rgb")
    np.testing.assert_array_equal(read_image(path).pixels, PAGES[0])
    assert "a.tif: only the first page is used" in caplog.text


def test_thumbnails_and_overviews_are_not_pages(path):
    with tifffile.TiffWriter(path) as writer:
        for step in (4, 1, 2):
            writer.write(PIXELS[::step, ::step], subfiletype=int(step > 1))
    assert count_pages(path) == 1
    np.testing.assert_array_equal(read_image(path).pixels, PIXELS)


def test_missing_pages_are_reported(path):
    tifffile.imwrite(path, PAGES, photometric="rgb")  # the later pages' tags are at the end
    path.write_bytes(path.read_bytes()[: PAGES.nbytes // 2])
    assert count_pages(path) > 1
    with pytest.raises(TruncatedVideoError, match=r"a\.tif: .*truncated.* Pages read: 1"):
        read_frames(path)
    tifffile.imwrite(path, PAGES[..., 0], imagej=True, truncate=True)
    with pytest.raises(TruncatedVideoError, match="ImageJ stack has no page index"):
        read_frames(path)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageWidth": 60_000, "ImageLength": 60_000}, "over the limit"),
        ({"TileWidth": 60_000, "TileLength": 60_000}, "tiles are much larger"),
        ({"ImageWidth": 4000, "ImageLength": 4000, "SamplesPerPixel": 999}, "exceed 4 GiB"),
        ({"Compression": 50_002}, "JPEGXL compression is unsupported"),
    ],
)
def test_oversized_or_unsupported_page_is_rejected(path, tags, message):
    tifffile.imwrite(path, INFRARED.astype(np.uint16), tile=(48, 80))
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages.first.tags[name].overwrite(value)
    with pytest.raises(MultiboxError, match=message):
        read_image(path)


def test_memory_estimate_covers_unused_bands(path):
    values = np.zeros((200, 200, 100), np.float32)
    options = {"planarconfig": "contig", "compression": "zlib", "rowsperstrip": 200}
    tifffile.imwrite(path, values, photometric="minisblack", **options)
    tracemalloc.start()
    try:
        read_image(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert values.nbytes < peak_bytes < estimate_decode_bytes(path)
