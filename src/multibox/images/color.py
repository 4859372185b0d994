"""Conversion of decoded frames to 8-bit SDR RGB, from any color matrix and from HDR.

FFmpeg converts the common matrices. Its tone mapper takes 4 to 8 s to build a lookup table, and it
rejects YCgCo, constant luminance and ICtCp, so these follow ITU-T H.273 and ITU-R BT.2100 here.
"""

from functools import cache

import av
import cv2
import numpy as np

# H.273 code points, which FFmpeg uses as enum values.
_UNSPECIFIED, _RESERVED_MATRIX, _YCGCO, _BT2020_NCL, _BT2020_CL, _ICTCP = 2, 3, 8, 9, 10, 14
_PQ, _HLG = 16, 18
_BT709_PRIMARIES = 1
_FULL_RANGE = 2

_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_YCGCO_TO_RGB = np.array([[1.0, -1, 1], [1, 1, 0], [1, -1, -1]])
_LMS_FROM_RGB = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_ICTCP_FROM_LMS = {
    _PQ: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    _HLG: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}

_REFERENCE_WHITE_NITS = 203  # BT.2408
_HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 1000, 1.2
_DISPLAY_GAMMA = 2.4  # BT.1886
_KNEE = 0.5  # luminance up to this fraction of reference white is preserved
_TABLE_SIZE = 2**16


def convert_to_rgb(frame: av.VideoFrame) -> np.ndarray:
    """Return `frame` as (H, W, 3) RGB uint8. Raise `ValueError` for an unsupported matrix."""
    if frame.colorspace == _RESERVED_MATRIX:  # some cameras write it instead of "unspecified"
        frame.colorspace = _UNSPECIFIED
    is_hdr = frame.color_trc in (_PQ, _HLG)
    if is_hdr and frame.colorspace == _ICTCP:
        lms = cv2.transform(_read_planes(frame), np.linalg.inv(_ICTCP_FROM_LMS[frame.color_trc]))
        linear = _linearize(_quantize(lms, np.uint16), frame.color_trc)
        return _tone_map(cv2.transform(linear, np.linalg.inv(_LMS_FROM_RGB)), frame)
    pixels = _apply_matrix(frame, np.uint16 if is_hdr else np.uint8)
    return _tone_map(_linearize(pixels, frame.color_trc), frame) if is_hdr else pixels


def _apply_matrix(frame: av.VideoFrame, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """Return nonlinear RGB at the full range of `dtype`."""
    if frame.colorspace == _YCGCO:
        return _quantize(cv2.transform(_read_planes(frame), _YCGCO_TO_RGB), dtype)
    if frame.colorspace == _BT2020_CL:
        return _quantize(_decode_constant_luminance(_read_planes(frame)), dtype)
    try:
        format = "rgb24" if dtype is np.uint8 else "rgb48le"
        return np.ascontiguousarray(frame.to_ndarray(format=format, threads=1))
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise ValueError(
            f"pixel format {frame.format.name} with color matrix {frame.colorspace} of "
            "ITU-T H.273 is unsupported"
        ) from error


def _read_planes(frame: av.VideoFrame) -> np.ndarray:
    """Return (H, W, 3) float32 luma from 0 to 1, and chroma from -0.5 to 0.5."""
    matrix, frame.colorspace = frame.colorspace, _BT2020_NCL  # unused, but FFmpeg validates it
    try:
        samples = frame.to_ndarray(format="yuv444p16le", dst_color_range="MPEG", threads=1)
    finally:
        frame.colorspace = matrix
    levels = samples.astype(np.float32)
    levels -= 256 * np.array([16, 128, 128], np.float32)
    levels /= 256 * np.array([219, 224, 224], np.float32)
    return levels


def _decode_constant_luminance(planes: np.ndarray) -> np.ndarray:
    """Convert BT.2020 constant luminance, in which green must be derived in linear light."""
    luma, cb, cr = planes.transpose(2, 0, 1)
    blue = luma + cb * np.where(cb <= 0, np.float32(1.9404), np.float32(1.5816))
    red = luma + cr * np.where(cr <= 0, np.float32(1.7184), np.float32(0.9936))
    signals = np.stack([luma, red, blue]).clip(0, 1)
    y, r, b = np.where(signals < 0.081, signals / 4.5, ((signals + 0.099) / 1.099) ** (1 / 0.45))
    g = ((y - _BT2020_LUMA[0] * r - _BT2020_LUMA[2] * b) / _BT2020_LUMA[1]).clip(0, 1)
    return np.dstack([red, np.where(g < 0.018, 4.5 * g, 1.099 * g**0.45 - 0.099), blue])


def _quantize(signal: np.ndarray, dtype: type[np.unsignedinteger]) -> np.ndarray:
    return (signal.clip(0, 1) * np.iinfo(dtype).max + 0.5).astype(dtype)


def _linearize(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Convert a uint16 HDR `signal` to linear light, as a fraction of the format's maximum."""
    return cv2.LUT(signal, _build_linear_table(transfer))


@cache
def _build_linear_table(transfer: int) -> np.ndarray:
    signal = np.linspace(0, 1, _TABLE_SIZE)
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        linear = ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear = np.where(signal <= 0.5, signal**2 / 3, highlights)
    return linear.astype(np.float32)


def _tone_map(linear: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Convert the linear RGB of `frame` to SDR: keep the midtones and compress the highlights."""
    gain: np.ndarray | float = 10_000 / _REFERENCE_WHITE_NITS
    if frame.color_trc == _HLG:  # scene light, to which the display applies a system gamma
        luminance = np.maximum(cv2.transform(linear, _BT2020_LUMA[None]), 0)
        gain = luminance ** (_HLG_SYSTEM_GAMMA - 1) * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
    if frame.color_primaries != _BT709_PRIMARIES:  # HDR uses BT.2020 unless it is tagged otherwise
        linear = cv2.transform(linear, _BT2020_TO_BT709)
    # One scale factor for all three channels preserves the hue.
    peak = np.maximum(np.maximum(linear[..., 0], linear[..., 1]), linear[..., 2]) * gain
    peak = np.maximum(peak, _KNEE)
    mapped_peak = 1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)  # has slope 1 at the knee
    scale = cv2.merge([gain * mapped_peak / peak] * 3)
    levels = cv2.multiply(linear, scale, scale=_TABLE_SIZE - 1, dtype=cv2.CV_16U)
    return cv2.LUT(levels, _build_gamma_table())


@cache
def _build_gamma_table() -> np.ndarray:
    return _quantize(np.linspace(0, 1, _TABLE_SIZE) ** (1 / _DISPLAY_GAMMA), np.uint8)
