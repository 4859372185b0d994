"""A real Label Studio on loopback. `make test-label-studio` installs it."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import httpx2
import pytest

EMAIL, PASSWORD, LEGACY_TOKEN = "test@example.com", "test-password", "test-token"
SETTINGS = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    "FEATURE_FLAGS_OFFLINE": "true",
    "LOCAL_FILES_SERVING_ENABLED": "true",
    # By default, Label Studio rejects a backend and its webhook on loopback.
    "ML_BLOCK_LOCAL_IP": "false",
    "SSRF_PROTECTION_ENABLED": "false",
}


class LabelStudio:
    def __init__(self, environment, port, document_root):
        self.url, self.document_root = f"http://127.0.0.1:{port}", document_root
        self.environment, self.legacy_token = environment, LEGACY_TOKEN
        headers = {"Authorization": f"Token {LEGACY_TOKEN}"}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def call_api(self, method, path, **options):
        response = self.http.request(method, f"/api/{path}", **options)
        assert response.is_success, response.text
        return response.json()

    def create_project(self, label_config):
        body = {"title": "multibox", "label_config": label_config}
        return self.call_api("POST", "projects/", json=body)["id"]

    def export_project(self, project_id, export_type, path):
        response = self.http.get(f"/api/projects/{project_id}/export?exportType={export_type}")
        path.write_bytes(response.raise_for_status().content)
        return path

    def review_in_browser(self, project_id, task_count, screenshot_directory):
        script = Path(__file__).with_name("drive_browser.py")
        arguments = self.url, EMAIL, PASSWORD, project_id, task_count, screenshot_directory
        command = [self.environment / "bin" / "python", script, *map(str, arguments)]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="session")
def studio(tmp_path_factory):
    if not (environment := os.environ.get("LABEL_STUDIO_VENV")):
        pytest.skip("needs a real Label Studio: run `make test-label-studio`")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    directory = tmp_path_factory.mktemp("label-studio")
    studio = LabelStudio(Path(environment).absolute(), port, directory / "studio")
    command = [
        *(studio.environment / "bin" / "label-studio", "start", "--no-browser"),
        *("--internal-host", "127.0.0.1", "--port", str(port), "--host", studio.url),
        *("--username", EMAIL, "--password", PASSWORD),
        *("--user-token", LEGACY_TOKEN, "--enable-legacy-api-token"),
    ]
    directories = {
        "LABEL_STUDIO_BASE_DATA_DIR": str(directory / "data"),
        "LOCAL_FILES_DOCUMENT_ROOT": str(studio.document_root),
        "XDG_CONFIG_HOME": str(directory / "config"),
        "XDG_CACHE_HOME": str(directory / "cache"),
    }
    variables = os.environ | SETTINGS | directories
    with (
        (log_path := directory / "server.log").open("w") as log,
        subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process,
        studio.http,
    ):
        try:
            while not is_listening(port):
                assert process.poll() is None, log_path.read_text()
                time.sleep(0.5)
            yield studio
        finally:
            process.terminate()


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0
