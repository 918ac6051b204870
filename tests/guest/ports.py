"""Tells each caller the address and port that its connection comes from: ports.py PORT."""

import socket
import sys

with socket.create_server(("::", int(sys.argv[1])), family=socket.AF_INET6, dualstack_ipv6=True) as server:
    held = []
    while True:
        connection, (address, port, *_) = server.accept()
        connection.sendall(f"{address.removeprefix('::ffff:')} {port}\n".encode())
        held = [*held[-50:], connection]
