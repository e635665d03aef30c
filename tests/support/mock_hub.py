"""A mock Hub on the loopback interface."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
from huggingface_hub import constants

DROP_CONNECTION, STALL = "drop connection", "stall"


@dataclass
class Response:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        response = self.server.response
        self.server.paths.append(self.path)
        if response == STALL:
            self.server.is_closing.wait()
        if response in (STALL, DROP_CONNECTION):
            return
        self.send_response(response.status)
        for name, value in (response.headers | {"Content-Length": len(response.body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_mock_hub(monkeypatch, cache_directory):
    """Point huggingface_hub at a server that answers every request with its `response` attribute."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.paths = []
        server.is_closing = threading.Event()
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": server.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's retry backoff
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()
            huggingface_hub.close_session()
