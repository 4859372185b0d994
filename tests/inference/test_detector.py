from dataclasses import replace
from io import BytesIO
from itertools import islice
from threading import Semaphore

import numpy as np
import pytest
from PIL import Image, ImageSequence
from support.inference import BlobEngine, assert_detections_close, draw_blobs
from support.video import write_video

from multibox import Detector, MultiboxError

detector = Detector(BlobEngine())


def test_draw_and_crops_use_the_model_intensity_range(tmp_path):
    engine = BlobEngine()
    normalization = replace(engine.card.normalisation, deep_pixels=(30_000, 30_200))
    engine.card = replace(engine.card, normalisation=normalization)
    pixels = np.full((100, 100), 30_000, np.uint16)
    pixels[20:40, 20:40] = 30_200
    Image.fromarray(pixels).save(tmp_path / "thermal.png")
    detections = Detector(engine).predict(tmp_path / "thermal.png")
    assert np.asarray(detections.crops()[0]).min() == 255
    assert detections.draw().getpixel((99, 99)) == (0, 0, 0)


def test_boxes_are_in_original_image_coordinates():
    detections = detector.predict(draw_blobs((200, 50), (20, 10, 100, 30), label=2))
    assert (detections.names, detections.size) == (["blue"], (200, 50))
    assert detections.boxes.tolist() == [[20, 10, 100, 30]]


@pytest.mark.parametrize("scale", [1, 10])  # the larger image is decoded at a reduced resolution
def test_all_input_types_give_the_same_detections(tmp_path, scale):
    pixels = draw_blobs((160 * scale, 120 * scale), np.array([16, 24, 80, 72]) * scale)
    Image.fromarray(pixels).save(path := tmp_path / "a.jpg")
    with Image.open(path) as image:
        sources = [
            path,
            str(path),
            path.read_bytes(),
            image,
            np.asarray(image),
            np.asfortranarray(image),
        ]
        first, *others = [detector.predict(source) for source in sources]
    assert len(first) == 1
    for detections in others:
        assert_detections_close(detections, first)


def test_list_input_returns_results_in_order():
    images = [draw_blobs((100, 100), (x, 0, x + 9, 9)) for x in range(20)]
    assert [detections.boxes[0, 0] for detections in detector.predict(images)] == list(range(20))
    assert detector.predict([]) == []


def test_stream_yields_errors_and_predict_raises_them(tmp_path):
    valid = draw_blobs((100, 100), (0, 0, 9, 9))
    sources = [valid, tmp_path / "missing.jpg", valid, None, None, None, valid]
    is_error = [isinstance(result, MultiboxError) for result in detector.stream(sources)]
    assert is_error == [False, True, False, True, True, True, False]
    with pytest.raises(MultiboxError, match=r"missing\.jpg: no such file"):
        detector.predict(sources)


def test_stream_prefetch_is_bounded():
    images = (draw_blobs((100, 100)) for _ in range(1000))
    assert len(list(islice(detector.stream(images), 5))) == 5
    assert sum(1 for _ in images) > 970


def draw_box_at(x):
    return draw_blobs((100, 100), (x, 0, x + 9, 9))


def yield_shared_buffer():
    buffer = draw_box_at(0)
    for x in range(24):
        buffer[:] = draw_box_at(x)
        yield buffer


def open_multipage_tiff():
    first, *others = [Image.fromarray(draw_box_at(x)) for x in range(24)]
    first.save(file := BytesIO(), "TIFF", save_all=True, append_images=others)
    return ImageSequence.Iterator(Image.open(file))


@pytest.mark.parametrize("method", [detector.predict, detector.stream])
@pytest.mark.parametrize("source", [yield_shared_buffer, open_multipage_tiff])
def test_source_may_reuse_its_buffer(method, source):
    assert [detections.boxes[0, 0] for detections in method(source())] == list(range(24))


def test_stream_yields_a_result_while_the_source_blocks():
    result_received = Semaphore(0)

    def yield_frames():
        for x in range(5):
            yield draw_box_at(x)
            assert result_received.acquire(timeout=10)

    for x, detections in enumerate(detector.stream(yield_frames())):
        assert detections.boxes[0, 0] == x
        result_received.release()


def test_videos_directories_and_globs_are_expanded(tmp_path):
    video = write_video(tmp_path / "a.mp4", [draw_box_at(x) for x in (0, 10, 20)])
    for x in (30, 40):
        Image.fromarray(draw_box_at(x)).save(tmp_path / f"b{x}.png")
    assert [detections.boxes[0, 0] for detections in detector.stream(str(video))] == [0, 10, 20]
    assert [result.boxes[0, 0] for result in detector.stream(tmp_path)] == [0, 10, 20, 30, 40]
    paths = [detections.path for detections in detector.predict(tmp_path / "b*.png")]
    assert paths == [str(tmp_path / name) for name in ("b30.png", "b40.png")]
    with pytest.raises(MultiboxError, match=r"detector\.video"):
        detector.predict(video)


def test_video_yields_frames_with_detections(tmp_path):
    video = write_video(tmp_path / "a.mp4", [draw_box_at(2 * x) for x in range(7)], 10)
    frames = list(detector.video(video, stride=3, track=True))
    assert [(frame.index, frame.time) for frame in frames] == [(0, 0), (3, 0.3), (6, 0.6)]
    assert [frame.detections.boxes[0, 0] for frame in frames] == [0, 6, 12]
    assert [frame.detections.ids.tolist() for frame in frames] == [[1]] * 3
    assert frames[2].pixels[4, 16, 0] > 200


@pytest.mark.parametrize("tile", [False, 50])
def test_classes_are_filtered_before_max_detections(tile):
    pixels = draw_box_at(0) + draw_box_at(20) + draw_blobs((100, 100), (50, 50, 60, 60), label=2)
    assert detector.predict(pixels, max_detections=2, tile=tile).names == ["red", "red"]
    assert detector.predict(pixels, max_detections=2, tile=tile, classes="Blue").names == ["blue"]


def test_score_defaults_to_the_model_threshold():
    strict_detector = Detector(BlobEngine())
    strict_detector.engine.card = replace(strict_detector.card, default_score=0.95)
    assert len(strict_detector.predict(draw_box_at(0))) == 0
    assert len(strict_detector.predict(draw_box_at(0), score=0)) == 1
