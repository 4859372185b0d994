from base64 import b64encode

import pytest
from support.serving import IMAGE, send_raw_request, send_request

from multibox import MultiboxError
from multibox.serving.access import API_KEY_VARIABLE, AccessPolicy


@pytest.fixture(autouse=True)
def unset_api_key(monkeypatch):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)


def test_loopback_server_checks_the_host_header(start_server):
    port = start_server().port
    for host in ["localhost", f"LOCALHOST.:{port}", "app.localhost", "[::1]:80", "127.0.0.1:9"]:
        assert send_request(port, "/health", headers={"Host": host})[0] == 200, host
    for host in ["app.test", "localhost.test", "127.0.0.1.test", "a.test@localhost", "[::1"]:
        for target, body in [("/", None), ("/health", None), ("/predict", IMAGE)]:
            status, error = send_request(port, target, body, {"Host": host})
            assert (status, "--allowed-hosts" in error["detail"]) == (403, True), host


@pytest.mark.parametrize(
    ("host", "local_address", "allowed_hosts", "expected"),
    [
        ("::1", "::1", None, False),
        ("App.test", "127.0.1.1", None, True),
        ("127.0.0.1", "127.0.0.1", ["APP.test:443"], True),
        ("127.0.0.1", "127.0.0.1", "app.test", True),
        ("127.0.0.1", "127.0.0.1", ["*"], True),
        ("0.0.0.0", "127.0.0.1", None, True),
        ("192.0.2.1", "192.0.2.1", None, True),
        ("0.0.0.0", "192.0.2.1", ["other.test"], False),
    ],
)
def test_allowed_hosts_depend_on_the_options(host, local_address, allowed_hosts, expected):
    policy = AccessPolicy.from_options(host, allowed_hosts, None)
    assert policy.is_host_allowed("app.test:8000", local_address) == expected


def test_cors_allows_only_the_listed_origins(start_server, monkeypatch):
    origin = {"Origin": "https://app.test"}
    _, headers, _ = send_raw_request(start_server().port, body=IMAGE, headers=origin)
    assert "Access-Control-Allow-Origin" not in headers

    monkeypatch.setenv(API_KEY_VARIABLE, "test-key")
    access = AccessPolicy.from_options("127.0.0.1", None, ["https://App.test:443/"])
    port = start_server(access=access).port
    key = {"Authorization": "Bearer test-key"}
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    for method, request_headers, expected in [
        ("OPTIONS", origin | preflight, (200, "https://app.test")),
        ("POST", origin | key, (200, "https://app.test")),
        ("POST", origin, (401, "https://app.test")),
        ("OPTIONS", {"Origin": "https://other.test"} | preflight, (400, None)),
        ("POST", {"Origin": "https://other.test"} | key, (200, None)),
    ]:
        status, headers, _ = send_raw_request(port, "/predict", IMAGE, request_headers, method)
        assert (status, headers["Access-Control-Allow-Origin"]) == expected


def test_api_key_protects_everything_but_the_health_status(start_server, monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "test:key\n")
    port = start_server(access=AccessPolicy.from_options("127.0.0.1", None, None)).port
    for target in ["/predict", "/annotate", "/preview"]:
        assert send_request(port, target, IMAGE)[0] == 401
    assert [send_request(port, target)[0] for target in ("/", "/openapi.json")] == [401, 401]
    assert send_request(port, "/health") == (200, {"status": "ok"})
    for authorization, expected_status in [
        ("Bearer test:key", 200),
        ("bearer test:key", 200),
        (f"Basic {b64encode(b'anyone:test:key').decode()}", 200),
        ("Bearer test", 401),
        ("Bearer ", 401),
        ("Bearer tést:key", 401),
        ("Basic é", 401),
        ("test:key", 401),
    ]:
        headers = {"Authorization": authorization}
        assert send_request(port, body=IMAGE, headers=headers)[0] == expected_status, authorization
        health = send_request(port, "/health", headers=headers)[1]
        assert ("classes" in health) == (expected_status == 200)


def test_empty_api_key_is_an_error(monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, " ")
    with pytest.raises(MultiboxError, match=API_KEY_VARIABLE):
        AccessPolicy.from_options("127.0.0.1", None, None)
