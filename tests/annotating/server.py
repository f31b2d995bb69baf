"""A server with OpenAI's chat API, on loopback, which replays answers and plays failures."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", prompt_tokens=100):
    message = {"role": "assistant", "content": content}
    return {
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 2},
    }


def error(status, message, **headers):
    return status, {"error": {"message": message}}, headers


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        found = self.server.answer(body["messages"][-1]["content"])
        if self.path != "/v1/chat/completions":
            found = error(404, "Not Found")
        found = completion(found) if isinstance(found, str) else found
        status, content, headers = found if isinstance(found, tuple) else (200, found, {})
        content = content if isinstance(content, bytes) else json.dumps(content, ensure_ascii=False).encode()
        self.send_response(status)
        for name, value in (
            {"content-type": "application/json", "content-length": len(content)} | headers
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """`answer` takes a text, and gives a reply, a completion, or a status with a body and headers."""

    request_queue_size = 64

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.requests, self.headers = answer, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    @property
    def asked(self):
        return [request["messages"][-1]["content"] for request in self.requests]

    def handle_error(self, request, address):
        """A killed client leaves its requests half sent."""


@contextmanager
def serving(answer):
    with Server(answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
