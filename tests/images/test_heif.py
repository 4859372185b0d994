import struct
from contextlib import suppress
from fractions import Fraction
from functools import cache
from io import BytesIO
from pathlib import Path

import av
import numpy as np
import pytest

from multibox.images.decode import read_header, read_image
from multibox.images.inputs import generate_test_image
from multibox.utils.errors import MultiboxError

TILE_COLORS = [(200, 40, 40), (40, 160, 60), (30, 60, 200), (128, 128, 128)]
TILE_SIDE, GRID_SIZE = 64, (120, 100)
GRID_PIXELS = (
    np.reshape(TILE_COLORS, (2, 2, 3)).repeat(TILE_SIDE, 0).repeat(TILE_SIDE, 1)[:100, :120]
)


def make_box(kind, *payloads):
    payload = b"".join(payloads)
    return struct.pack(">I", 8 + len(payload)) + kind + payload


@cache
def encode_tiles(side):
    """Return the `hvcC` payload, and the HEVC data of each tile."""
    with av.open(buffer := BytesIO(), "w", format="mp4") as container:
        options = {"preset": "ultrafast", "x265-params": "keyint=1:qp=4:log-level=none:pools=none"}
        stream = container.add_stream("libx265", 1, options, width=side, height=side)
        for index, color in enumerate(TILE_COLORS):
            frame = av.VideoFrame.from_ndarray(np.full((side, side, 3), color, np.uint8))
            frame.pts, frame.time_base = index, Fraction(1)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    with av.open(BytesIO(buffer.getvalue())) as container:
        packets = [bytes(packet) for packet in container.demux() if packet.size]
        return container.streams.video[0].codec_context.extradata, packets


def make_grid_heic(*transforms, size=GRID_SIZE, tile_side=TILE_SIDE, coded_side=TILE_SIDE):
    """Build a 2 x 2 grid, as phones store photos. Items 1 to 4 are tiles, and 5 is the grid."""
    config, tiles = encode_tiles(coded_side)
    items, version = [*tiles, struct.pack(">4B2I", 0, 1, 1, 1, *size)], bytes(4)
    properties = [
        make_box(b"hvcC", config),
        make_box(b"ispe", version, struct.pack(">2I", tile_side, tile_side)),
        make_box(b"ispe", version, struct.pack(">2I", *size)),
        *transforms,
    ]
    entries, locations, associations, offset = [], [], [], 0
    for item_id, data in enumerate(items, 1):
        kind, indices = (
            (b"hvc1", [0x81, 2]) if item_id < 5 else (b"grid", range(3, len(properties) + 1))
        )
        entries.append(make_box(b"infe", struct.pack(">B3x2H", 2, item_id, 0), kind, b"\0"))
        locations.append(struct.pack(">4H2I", item_id, 1, 0, 1, offset, len(data)))
        associations.append(struct.pack(">HB", item_id, len(indices)) + bytes(indices))
        offset += len(data)
    return make_box(b"ftyp", b"heic", version, b"mif1heic") + make_box(
        b"meta",
        version,
        make_box(b"pitm", version, struct.pack(">H", 5)),
        make_box(b"iinf", version, struct.pack(">H", 5), *entries),
        make_box(b"iloc", struct.pack(">B3x2BH", 1, 0x44, 0, 5), *locations),
        make_box(b"iref", version, make_box(b"dimg", struct.pack(">6H", 5, 4, 1, 2, 3, 4))),
        make_box(
            b"iprp",
            make_box(b"ipco", *properties),
            make_box(b"ipma", version, struct.pack(">I", 5), *associations),
        ),
        make_box(b"idat", *items),
    )


def test_rotated_heic_is_decoded_upright():
    """The file is `generate_test_image((96, 64))`, with the rotation of a portrait photo."""
    content = Path(__file__).with_name("rotated.heic").read_bytes()
    image, upright = read_image(content), np.rot90(generate_test_image((96, 64)), -1)
    assert image.size == read_header(content).size == (64, 96)
    assert np.abs(image.pixels - upright.astype(int)).mean() < 12
    with pytest.raises(MultiboxError, match="not a readable image"):
        read_image(content[:-200])


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ([], GRID_PIXELS),
        ([make_box(b"irot", b"\1")], np.rot90(GRID_PIXELS)),
        ([make_box(b"imir", b"\0")], GRID_PIXELS[::-1]),
        ([make_box(b"irot", b"\3"), make_box(b"imir", b"\1")], GRID_PIXELS.transpose(1, 0, 2)),
        (
            [make_box(b"clap", struct.pack(">8i", 80, 1, 90, 1, -20, 1, 5, 1))],
            GRID_PIXELS[10:, :80],
        ),
    ],
)
def test_grid_is_assembled_and_transformed(transforms, expected):
    content = make_grid_heic(*transforms)
    assert read_header(content).size == expected.shape[1::-1]
    np.testing.assert_allclose(read_image(content).pixels, expected, atol=4)


def test_container_color_tags_override_the_bitstream():
    full_range = make_box(b"colr", b"nclx", struct.pack(">3HB", 1, 13, 6, 0x80))
    assert read_image(make_grid_heic(full_range)).pixels[-1, -1].tolist() == [126] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (200, 100)}, "grid does not match"),
        ({"size": (20_000, 20_000), "tile_side": 10_000}, "over the limit"),
        ({"coded_side": 256}, "HEVC data is damaged"),
    ],
)
def test_inconsistent_or_oversized_image_is_rejected(options, message):
    with pytest.raises(MultiboxError, match=message):
        read_image(make_grid_heic(**options))


def test_corrupt_metadata_raises_only_multibox_errors():
    content, decoded_count = make_grid_heic(make_box(b"irot", b"\1")), 0
    offsets = [
        *range(content.index(b"hvcC") + 30),
        *range(content.index(b"ispe"), content.index(b"idat")),
    ]
    for offset in offsets:
        with suppress(MultiboxError):
            read_image(content[:offset] + b"\xff" + content[offset + 1 :])
            decoded_count += 1
    assert 0 < decoded_count < len(offsets)
