"""A server on this machine that follows a script."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Follows the server's script, one entry a request, and then gives its usual reply."""

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(self)
        with suppress(ConnectionError):
            (self.server.script.pop(0) if self.server.script else self.server.usual)(self)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(path, usual):
    with Server(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen, server.usual = [], [], usual
        server.url = f"http://127.0.0.1:{server.server_port}{path}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def reply(content, status=200, headers=None):
    def send(handler):
        body = (content if isinstance(content, str) else json.dumps(content)).encode()
        handler.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            handler.send_header(name, str(value))
        handler.end_headers()
        handler.wfile.write(body)

    return send


def slow(handler):
    time.sleep(2)
