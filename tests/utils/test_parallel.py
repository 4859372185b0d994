import sys
from itertools import count, islice
from threading import Event
from unittest.mock import Mock

import pytest

from multibox.utils.parallel import (
    batched,
    map_chunked,
    map_in_processes,
    map_ordered,
    map_streaming,
    prefetch_files,
    run_in_background,
    split_guided,
)


def yield_three_then_fail():
    yield from range(3)
    raise OSError("truncated")


def double_batch(batch):
    return [2 * item for item in batch]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda items: map_ordered(str, items, workers=4), ["0", "1", "2"]),
        (lambda items: map_streaming(double_batch, items, workers=4, batch_size=2), [0, 2, 4]),
        (lambda items: batched(items, 2), [[0, 1], [2]]),
    ],
)
def test_pending_results_are_yielded_before_an_input_error(transform, expected):
    results = transform(yield_three_then_fail())
    assert list(islice(results, len(expected))) == expected
    with pytest.raises(OSError, match="truncated"):
        next(results)


def test_map_ordered_prefetches_a_bounded_number_of_items():
    items = iter(range(1000))
    results = map_ordered(str, items, workers=2)
    assert list(islice(results, 10)) == list(map(str, range(10)))
    results.close()
    assert next(items) <= 10 + 2 * 2


def test_map_streaming_propagates_worker_errors():
    with pytest.raises(ZeroDivisionError):
        list(map_streaming(lambda batch: [1 / (x - 7) for x in batch], count(), 2, batch_size=3))


def test_map_streaming_closes_its_input_when_the_consumer_stops():
    closed = Event()

    def count_forever():
        try:
            yield from count()
        finally:
            closed.set()

    results = list(islice(map_streaming(double_batch, count_forever(), 3, 4), 500))
    assert results == list(range(0, 1000, 2))
    assert closed.wait(10)


def test_background_tasks_finish_after_an_interrupt_and_propagate_errors():
    def submit_then_interrupt(function):
        with run_in_background(function) as submit:
            for item in range(10):
                submit(item)
            raise KeyboardInterrupt

    processed = []
    with pytest.raises(KeyboardInterrupt):
        submit_then_interrupt(processed.append)
    assert processed == list(range(10))
    with pytest.raises(ZeroDivisionError):
        submit_then_interrupt(lambda item: 1 / (item - 9))


@pytest.mark.parametrize("item_count", [0, 3, 100])
def test_chunked_results_are_flattened_in_input_order(item_count):
    assert map_chunked(str, range(item_count), size=8) == list(map(str, range(item_count)))


def test_map_in_processes_preserves_order():
    assert map_in_processes(abs, range(0, -7, -1)) == list(range(7))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux prefetches")
def test_prefetch_yields_every_item_even_if_its_file_is_missing(tmp_path, monkeypatch):
    block_counts = count()  # as if every batch read from the disk
    monkeypatch.setattr("resource.getrusage", lambda _: Mock(ru_inblock=next(block_counts)))
    (tmp_path / "0").write_bytes(b"content")
    items = list(range(300))
    assert list(prefetch_files(items, lambda item: tmp_path / str(item % 2))) == items


def test_guided_batches_shrink_to_single_items_and_keep_the_order():
    batches = list(split_guided(range(20), max_size=4, workers=3))
    assert [len(batch) for batch in batches] == [4, 4, 4, 3, 2, 1, 1, 1]
    assert [item for batch in batches for item in batch] == list(range(20))
    assert not list(split_guided([], max_size=4, workers=3))
