"""A web server for URL transfers: web.py PORT. GET /N answers with N bytes, and PUT takes any."""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CHUNK = bytes(1 << 16)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, count):
        self.send_response(200)
        self.send_header("Content-Length", str(count))
        self.end_headers()

    def do_GET(self):
        self.answer(count := int(self.path.rpartition("/")[2]))
        for start in range(0, count, len(CHUNK)):
            self.wfile.write(CHUNK[: count - start])

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(0)


ThreadingHTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
