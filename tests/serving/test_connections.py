import socket
from contextlib import ExitStack, suppress

from support.serving import IMAGE, begin_upload, connect, read_response, send_request, wait_until

PARTIAL_HEADERS = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


def open_socket(port, data):
    client = socket.create_connection(("127.0.0.1", port), timeout=30)
    client.sendall(data)
    return client


def read_until_closed(client):
    """Return the data that `client` receives. This times out if the server never closes it."""
    data = b""
    with suppress(ConnectionError):
        while chunk := client.recv(4096):
            data += chunk
    return data


def test_header_timeout_closes_idle_connections_but_not_uploads(start_server):
    _, server, port = start_server()
    with connect(port) as upload, connect(port) as reused:
        begin_upload(upload, len(IMAGE), IMAGE[:10])
        reused.request("GET", "/health")
        assert read_response(reused)[0] == 200
        server.header_timeout_seconds = 0.1
        reused.sock.sendall(PARTIAL_HEADERS + b"\r\n" + PARTIAL_HEADERS)
        assert read_until_closed(reused.sock).count(b"200 OK") == 1
        for data in [b"", PARTIAL_HEADERS]:
            with open_socket(port, data) as client:
                assert read_until_closed(client) == b""

        (connection,) = server.open_connections
        connection.loop.call_soon_threadsafe(connection._handle_timeout)
        upload.send(IMAGE[10:])
        assert read_response(upload)[0] == 200


def test_connection_limit_closes_the_oldest_idle_connections(start_server):
    _, server, port = start_server()
    server.max_connections, server.header_timeout_seconds = 4, 600
    with connect(port) as upload, ExitStack() as cleanup:
        begin_upload(upload, len(IMAGE), IMAGE[:10])
        wait_until(lambda: server.server_state.tasks)
        idle = [cleanup.enter_context(open_socket(port, PARTIAL_HEADERS)) for _ in range(4)]
        assert send_request(port, body=IMAGE)[0] == 200
        assert [read_until_closed(client) for client in idle[:2]] == [b"", b""]
        idle[-1].sendall(b"\r\n")
        assert idle[-1].recv(12) == b"HTTP/1.1 200"
        upload.send(IMAGE[10:])
        assert read_response(upload)[0] == 200
