import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from support.inference import BlobEngine
from support.serving import IMAGE, PIXELS, Gate, connect, read_response, send_request, wait_until

from multibox.images.decode import read_image
from multibox.images.encode import encode_image
from multibox.serving import jobs
from multibox.serving.workers import LARGE_JOB_BUDGET_BYTES, BudgetedExecutor

LARGE_IMAGE = encode_image(PIXELS, ".bmp")  # `decoder_gate` reports it as 60% of the budget


@pytest.fixture
def decoder_gate(monkeypatch):
    """Return a gate that blocks the decoding of `LARGE_IMAGE`."""
    gate = Gate()
    decoders = {LARGE_IMAGE: gate.wrap(read_image), IMAGE: read_image}
    costs = {LARGE_IMAGE: 0.6 * LARGE_JOB_BUDGET_BYTES, IMAGE: 1}
    monkeypatch.setattr(jobs, "read_image", lambda data, *args: decoders[data](data, *args))
    monkeypatch.setattr(jobs, "estimate_decode_bytes", lambda data, _: costs[data])
    return gate


def test_overload_returns_503_while_health_responds(start_server):
    engine, gate = BlobEngine(), Gate()
    port = start_server(engine, max_requests=2).port
    engine.run = gate.wrap(engine.run)
    with ThreadPoolExecutor(2) as clients:
        admitted = [clients.submit(send_request, port, body=IMAGE) for _ in range(2)]
        gate.wait_for_calls(2)
        refused, health = send_request(port, body=IMAGE), send_request(port, "/health")
        gate.opened.set()
    assert refused[0] == 503
    assert (health[1]["status"], health[1]["classes"]) == ("ok", ["red", "green", "blue"])
    assert [request.result()[0] for request in admitted] == [200, 200]


def test_large_images_queue_for_memory_while_small_ones_are_served(start_server, decoder_gate):
    app, _, port = start_server()
    with ExitStack() as cleanup:
        connections = [cleanup.enter_context(connect(port)) for _ in range(4)]
        for connection in connections:
            connection.request("POST", "/predict", LARGE_IMAGE)
        decoder_gate.wait_for_calls(1)
        wait_until(lambda: app.state.pool.request_count == 4)
        assert send_request(port, body=IMAGE)[0] == 200
        assert len(decoder_gate.calls) == 1
        decoder_gate.opened.set()
        assert [read_response(connection)[0] for connection in connections] == [200] * 4


def test_work_stops_when_the_client_disconnects(start_server, decoder_gate):
    engine, engine_gate = BlobEngine(), Gate()
    app, _, port = start_server(engine)
    engine.run = engine_gate.wrap(engine.run)
    engine_gate.opened.set()
    with connect(port) as running, connect(port) as queued:
        running.request("POST", "/predict", LARGE_IMAGE)
        decoder_gate.wait_for_calls(1)
        queued.request("POST", "/predict", LARGE_IMAGE)
        wait_until(lambda: app.state.pool.request_count == 2)
        running.close()
    wait_until(lambda: app.state.pool.request_count == 1)
    assert send_request(port, "/health")[0] == 200
    decoder_gate.opened.set()
    wait_until(lambda: app.state.pool.request_count == 0)
    assert (len(decoder_gate.calls), len(engine_gate.calls)) == (1, 0)
    assert send_request(port, body=LARGE_IMAGE)[0] == 200


def test_memory_limit_grows_with_max_megapixels(start_server, monkeypatch):
    monkeypatch.setattr(jobs, "estimate_decode_bytes", lambda *_: 1_200_000_000)
    status, error = send_request(start_server().port, body=IMAGE)
    assert (status, "needs 1200 MB" in error["detail"]) == (413, True)
    assert send_request(start_server(max_megapixels=100).port, body=IMAGE)[0] == 200


def test_cancelled_task_holds_its_memory_and_the_queue_keeps_its_order():
    gate, started = Gate(), []

    async def run_tasks(executor):
        first = asyncio.create_task(executor.run(gate.wrap(lambda _: started.append(0)), 6))
        await asyncio.to_thread(gate.wait_for_calls, 1)
        first.cancel()
        others = [
            asyncio.create_task(executor.run(lambda _, index=index: started.append(index), cost))
            for index, cost in [(1, 10), (2, 1)]
        ]
        assert not (await asyncio.wait([first, *others], timeout=0.05))[0]
        gate.opened.set()
        await asyncio.gather(*others)
        assert first.cancelled()

    with closing(BudgetedExecutor(thread_count=3, budget_bytes=10)) as executor:
        asyncio.run(run_tasks(executor))
    assert started == [0, 1, 2]
