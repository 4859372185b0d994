"""HEIC decoding: the HEIF container (ISO/IEC 23008-12) is parsed here, and FFmpeg decodes HEVC.

The maintained Python bindings of libheif bundle a GPL encoder. FFmpeg can demux HEIF, but PyAV does
not expose the tile grid in which phones store every photo.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np

from multibox.boxes.ops import Size
from multibox.images.color import convert_to_rgb

_ALPHA_URNS = (b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
_MAX_ENTRY_COUNT = 20_000  # boxes, extents or associations; a 200-megapixel photo has 800 tiles
_TILE_BYTES_PER_PIXEL = 72  # peak, with HDR tone mapping
_MAX_PADDING = 128  # pixels that the encoder and the decoder may add to a side of a frame


class _Reader:
    """A big-endian cursor over `data` that raises instead of reading past the end."""

    def __init__(self, data: memoryview) -> None:
        self.data = data  # the unread bytes

    def read_bytes(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.data):
            raise ValueError("it is truncated")
        value, self.data = self.data[:size], self.data[size:]
        return value

    def read_int(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.read_bytes(size), signed=signed)

    def read_version(self) -> int:
        """Read the version of a full box, and skip its flags."""
        return self.read_int(4) >> 24

    def read_boxes(self) -> Iterator[tuple[bytes, memoryview]]:
        """Yield the type and the payload of each remaining box."""
        for _ in range(_MAX_ENTRY_COUNT):
            if not self.data:
                return
            size, kind = self.read_int(4), bytes(self.read_bytes(4))
            size = self.read_int(8) - 16 if size == 1 else size - 8 if size else len(self.data)
            yield kind, self.read_bytes(size)
        raise ValueError("it has too many boxes")


class _Layout(NamedTuple):
    """Where the coded images of an item are, and how the assembled image is then transformed."""

    tiles: list[int]  # item ids, in row-major order
    column_count: int
    tile_size: Size
    size: Size  # before the transforms
    properties: dict[bytes, memoryview]  # includes the transforms, in order


class HeifImage:
    """The primary image of a HEIF file. The constructor reads only metadata."""

    def __init__(self, content: bytes) -> None:
        self._content = memoryview(content)
        meta = next(
            (box for kind, box in _Reader(self._content).read_boxes() if kind == b"meta"), None
        )
        try:
            self._boxes = dict(_Reader(meta[4:]).read_boxes()) if meta else {}
            self._types = _parse_item_types(self._boxes[b"iinf"])
            self._extents = _parse_item_extents(self._boxes[b"iloc"])
            self._properties = _parse_item_properties(self._boxes[b"iprp"])
            self._references = _parse_item_references(self._boxes.get(b"iref"))
            primary_id = int.from_bytes(self._boxes[b"pitm"][4:])
            self._color, self._alpha = self._get_layout(primary_id), self._find_alpha(primary_id)
        except LookupError as error:
            raise ValueError("its HEIF metadata is incomplete") from error
        self.coded_size = self._color.size
        # Views of a broadcast array allocate no memory.
        view = _apply_transforms(np.broadcast_to(False, self.coded_size[::-1]), self._color)
        self.size: Size = view.shape[1], view.shape[0]  # upright

    def estimate_buffer_bytes(self) -> int:
        """Return an upper bound on the memory for decoding and converting one tile."""
        width, height = self._color.tile_size
        return _TILE_BYTES_PER_PIXEL * (width + _MAX_PADDING) * (height + _MAX_PADDING)

    def decode(self) -> np.ndarray:
        """Return upright uint8 pixels, as (H, W, 3) RGB or (H, W, 4) RGBA."""
        try:
            pixels = self._decode_layout(self._color, is_alpha=False)
            if self._alpha:
                pixels = np.dstack([pixels, self._decode_layout(self._alpha, is_alpha=True)])
        except LookupError as error:
            raise ValueError("its HEIF metadata is incomplete") from error
        except av.FFmpegError as error:
            raise ValueError("its HEVC data is damaged") from error
        return np.ascontiguousarray(_apply_transforms(pixels, self._color))

    def _get_layout(self, item_id: int) -> _Layout:
        properties = self._properties[item_id]
        tiles, column_count, size = [item_id], 1, _parse_size(properties)
        tile_width, tile_height = size
        if self._types[item_id] == b"grid":
            _, _, last_row, last_column, *_ = self._read_item(item_id)[:4]
            tiles, column_count = self._references[b"dimg", item_id], last_column + 1
            tile_width, tile_height = _parse_size(self._properties[tiles[0]])
            if (
                len(tiles) != (last_row + 1) * column_count
                or not last_column * tile_width < size[0] <= column_count * tile_width
                or not last_row * tile_height < size[1] <= (last_row + 1) * tile_height
                or tile_width * tile_height > max(4 * size[0] * size[1], 1024**2)
            ):
                raise ValueError("its tile grid does not match its size")
        if unsupported := {self._types[tile] for tile in tiles} - {b"hvc1"}:
            raise ValueError(
                f"HEIF item type {min(unsupported).decode('latin-1')!r} is unsupported"
            )
        return _Layout(tiles, column_count, (tile_width, tile_height), size, properties)

    def _find_alpha(self, primary_id: int) -> _Layout | None:
        for (kind, item_id), targets in self._references.items():
            urn = bytes(self._properties.get(item_id, {}).get(b"auxC", b"")[4:])
            if kind == b"auxl" and primary_id in targets and urn.startswith(_ALPHA_URNS):
                layout = self._get_layout(item_id)
                return layout if layout.size == _parse_size(self._properties[primary_id]) else None
        return None

    def _read_item(self, item_id: int) -> bytes:
        is_inline, extents = self._extents[item_id]
        data = self._boxes[b"idat"] if is_inline else self._content
        extents = [(offset, length or len(data) - offset) for offset, length in extents]
        if sum(abs(length) for _, length in extents) > len(data):
            raise ValueError("it is truncated")
        return b"".join(_Reader(data[offset:]).read_bytes(length) for offset, length in extents)

    def _decode_layout(self, layout: _Layout, is_alpha: bool) -> np.ndarray:
        tile_width, tile_height = layout.tile_size
        pixels = np.empty((*layout.size[::-1], 1 if is_alpha else 3), np.uint8)
        for index, item_id in enumerate(layout.tiles):
            frame = self._decode_frame(item_id, layout.tile_size)
            if is_alpha:
                tile = frame.to_ndarray(format="gray", src_color_range="JPEG")[..., None]
            else:
                if nclx := layout.properties.get(b"nclx", self._properties[item_id].get(b"nclx")):
                    _apply_color_tags(frame, nclx)
                tile = convert_to_rgb(frame)
            row, column = divmod(index, layout.column_count)
            target = pixels[row * tile_height :, column * tile_width :][:tile_height, :tile_width]
            target[:] = tile[: target.shape[0], : target.shape[1]]
        return pixels

    def _decode_frame(self, item_id: int, size: Size) -> av.VideoFrame:
        decoder = av.CodecContext.create("hevc", "r")
        decoder.extradata, decoder.thread_count = bytes(self._properties[item_id][b"hvcC"]), 1
        # The bitstream has its own size, which the caller's pixel limit has not been applied to.
        max_pixels = min((size[0] + _MAX_PADDING) * (size[1] + _MAX_PADDING), 2**31 - 1)
        decoder.options = {"max_pixels": str(max_pixels), "err_detect": "explode"}
        frames = decoder.decode(av.Packet(self._read_item(item_id))) or decoder.decode(None)
        if not frames or frames[0].width < size[0] or frames[0].height < size[1]:
            raise ValueError("its HEVC data is damaged")
        return frames[0]


def _parse_item_types(box: memoryview) -> dict[int, bytes]:
    reader, types = _Reader(box), {}
    reader.read_int(4 if reader.read_version() else 2)  # the entry count
    for _, payload in reader.read_boxes():
        entry = _Reader(payload)
        item_id = entry.read_int(4 if entry.read_version() > 2 else 2)
        types[item_id] = bytes(entry.read_bytes(6)[2:])
    return types


def _parse_item_extents(box: memoryview) -> dict[int, tuple[bool, list[tuple[int, int]]]]:
    """Map each item id to whether its data is in `idat`, and to its (offset, length) extents."""
    reader, items, total_count = _Reader(box), {}, 0
    version = reader.read_version()
    offset_size, length_size = divmod(reader.read_int(1), 16)
    base_size, index_size = divmod(reader.read_int(1), 16)
    id_size = 4 if version > 1 else 2
    for _ in range(reader.read_int(id_size)):
        item_id, is_inline = reader.read_int(id_size), version > 0 and reader.read_int(2) & 15 == 1
        reader.read_int(2)  # the data reference index
        base, extent_count, extents = reader.read_int(base_size), reader.read_int(2), []
        if (total_count := total_count + max(extent_count, 1)) > _MAX_ENTRY_COUNT:
            raise ValueError("it has too many items")
        for _ in range(extent_count):
            reader.read_int(index_size if version else 0)
            extents.append((base + reader.read_int(offset_size), reader.read_int(length_size)))
        items[item_id] = is_inline, extents
    return items


def _parse_item_properties(box: memoryview) -> dict[int, dict[bytes, memoryview]]:
    """Map each item id to its properties by type, in order. `colr` is keyed by its subtype."""
    boxes = list(_Reader(box).read_boxes())
    definitions = [
        (bytes(payload[:4]), payload[4:]) if kind == b"colr" else (kind, payload)
        for kind, payload in _Reader(dict(boxes)[b"ipco"]).read_boxes()
    ]
    properties: dict[int, dict[bytes, memoryview]] = defaultdict(dict)
    for reader in (_Reader(payload) for kind, payload in boxes if kind == b"ipma"):
        version, index_size = reader.read_int(1), 1 + reader.read_int(3) % 2
        for _ in range(reader.read_int(4)):
            item_properties = properties[reader.read_int(4 if version else 2)]
            if len(properties) > _MAX_ENTRY_COUNT:
                raise ValueError("it has too many items")
            for _ in range(reader.read_int(1)):
                # The high bit marks an essential property, and indices start at 1.
                if index := reader.read_int(index_size) % 2 ** (8 * index_size - 1):
                    item_properties.update([definitions[index - 1]])
    return dict(properties)


def _parse_item_references(box: memoryview | None) -> dict[tuple[bytes, int], list[int]]:
    """Map (reference type, source item id) to the target item ids."""
    if box is None:
        return {}
    reader, references = _Reader(box), {}
    id_size = 4 if reader.read_version() else 2
    for kind, payload in reader.read_boxes():
        entry = _Reader(payload)
        source_id, target_count = entry.read_int(id_size), entry.read_int(2)
        references[kind, source_id] = [entry.read_int(id_size) for _ in range(target_count)]
    return references


def _parse_size(properties: dict[bytes, memoryview]) -> Size:
    reader = _Reader(properties[b"ispe"][4:])
    width, height = reader.read_int(4), reader.read_int(4)
    if not width or not height:
        raise ValueError("its size is zero")
    return width, height


def _apply_color_tags(frame: av.VideoFrame, nclx: memoryview) -> None:
    """Replace the bitstream's color tags with the container's, which take precedence."""
    reader = _Reader(nclx)
    frame.color_primaries, frame.color_trc, frame.colorspace = (
        reader.read_int(2) for _ in range(3)
    )
    frame.color_range = 1 + reader.read_int(1) // 128  # 1 is limited range, and 2 is full range


def _apply_transforms(pixels: np.ndarray, layout: _Layout) -> np.ndarray:
    """Return a cropped, rotated and mirrored view of `pixels`. HEIF readers ignore EXIF's tag."""
    for kind, payload in layout.properties.items():
        reader = _Reader(payload)
        if kind == b"irot":
            pixels = np.rot90(pixels, reader.read_int(1) % 4)
        elif kind == b"imir":
            pixels = np.flip(pixels, reader.read_int(1) % 2)
        elif kind == b"clap":  # four fractions: the size, and the offset from the image center
            width, height, x_offset, y_offset = (
                reader.read_int(4, signed=True) / (reader.read_int(4) or 1) for _ in range(4)
            )
            left = max(0, int(x_offset + (pixels.shape[1] - width) / 2))
            top = max(0, int(y_offset + (pixels.shape[0] - height) / 2))
            pixels = pixels[top : top + max(0, round(height)), left : left + max(0, round(width))]
    if not pixels.size:
        raise ValueError("its crop is empty")
    return pixels
