"""Send the daemon one request in protocol 1, as a hook would, and print the reply: ask.py VERB [ARGUMENT...]"""

import contextlib
import os
import socket
import sys
import time

body = b"".join(os.fsencode(word) + b"\0" for word in ("1", *sys.argv[1:]))
deadline = time.monotonic() + 30
while True:
    with contextlib.suppress(ConnectionError, FileNotFoundError), socket.socket(socket.AF_UNIX) as daemon:
        daemon.settimeout(300)
        daemon.connect("/run/condor_docker_net/daemon.sock")
        with contextlib.suppress(BrokenPipeError):  # a refusal is sent without reading the request
            daemon.sendall(len(body).to_bytes(4, "big") + body)
        answer = daemon.makefile("rb")
        if reply := answer.read(int.from_bytes(answer.read(4), "big")):
            break
    if time.monotonic() > deadline:
        sys.exit("the daemon does not answer")
    time.sleep(0.2)
word, *arguments = reply.decode(errors="replace").split("\0")[:-1]
print(word, " ".join(arguments))
