"""The other end of test traffic: server.py ADDRESS PORT.

Over TCP a client says "get N", "put N", "slow N", "echo" or "who" on one line. Over UDP each datagram is answered
with as many bytes as the number that it begins with.
"""

import socket
import socketserver
import sys
import threading
import time
from pathlib import Path

CHUNK = bytes(1 << 20)


class Stream(socketserver.StreamRequestHandler):
    def handle(self):
        verb, *count = self.rfile.readline().split()
        left = total = int(count[0]) if count else 0
        if verb == b"who":
            self.wfile.write(self.client_address[0].removeprefix("::ffff:").encode() + b"\n")
        while verb == b"echo" and (data := self.rfile.read1()):
            self.wfile.write(data)
        while verb == b"get" and left:
            left -= self.request.send(memoryview(CHUNK)[:left])
        while verb in (b"put", b"slow") and left and (data := self.rfile.read(min(left, 1 << 16))):
            left -= len(data)
            time.sleep(0.1 * (verb == b"slow"))
        if verb == b"slow":
            Path(f"/tmp/slow-{total}").write_text(str(total - left))


def datagrams(family, address):
    with socket.socket(family, socket.SOCK_DGRAM) as server:
        server.bind(address)
        while True:
            data, client = server.recvfrom(1 << 16)
            server.sendto(bytes(int(data.split()[0])), client)


class Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


address = (sys.argv[1], int(sys.argv[2]))
threading.Thread(target=datagrams, args=(Server.address_family, address), daemon=True).start()
Server(address, Stream).serve_forever()
