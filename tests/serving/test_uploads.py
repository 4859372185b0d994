import errno
from contextlib import ExitStack

import pytest
from support.serving import (
    FILE_PART,
    FORM_HEADERS,
    IMAGE,
    begin_upload,
    connect,
    make_form,
    read_response,
    send_request,
    wait_until,
)


@pytest.mark.parametrize("timeout_name", ["upload_timeout_seconds", "read_timeout_seconds"])
def test_oversized_stalled_and_aborted_uploads_end_their_request(start_server, timeout_name):
    _, server, port = start_server(**{timeout_name: 0.1})
    for length, status in [(10**12, 413), (1000, 408)]:
        with connect(port) as connection:
            begin_upload(connection, length, b"x")
            assert read_response(connection)[0] == status
    with connect(port) as connection:
        begin_upload(connection, 1000, b"x")
    assert send_request(port, "/health")[0] == 200
    wait_until(lambda: not server.server_state.tasks)


def test_stalled_uploads_never_block_a_request(start_server):
    _, server, port = start_server(max_requests=2, read_timeout_seconds=60)
    with ExitStack() as cleanup:
        stalled = [cleanup.enter_context(connect(port)) for _ in range(4)]
        for count, connection in enumerate(stalled, 1):
            begin_upload(connection, len(IMAGE))
            wait_until(lambda count=count: len(server.server_state.tasks) == count)
        assert send_request(port, body=IMAGE)[0] == 200
        assert read_response(stalled[0])[0] == 503  # evicted, as it was stalled longest
        for connection in stalled[1:]:
            connection.send(IMAGE)
            assert read_response(connection)[0] == 200


def test_large_uploads_are_buffered_on_disk(start_server, monkeypatch):
    port = start_server().port
    padded_image = IMAGE + bytes(2**21)
    requests = [(padded_image, None), (make_form((FILE_PART[0], padded_image)), FORM_HEADERS)]
    for body, headers in requests:
        assert len(send_request(port, body=body, headers=headers)[1]["detections"]) == 2

    def raise_disk_full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", raise_disk_full)
    for body, headers in requests:
        status, error = send_request(port, body=body, headers=headers)
        assert (status, "No space left" in error["detail"]) == (503, True)
    assert send_request(port, body=IMAGE)[0] == 200
