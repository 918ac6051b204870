"""DOCKER: the starter's docker command, with our network and cgroup parent added to `create`.

docker.sh comes first, and leaves to this all that is not plain.
"""

import posix
import sys
import time

from . import client, process, protocol
from .site import Site

_PATIENCE_SECONDS = 3
_TRIAL_SECONDS = 30  # systemd's socket accepts even while the daemon cannot start


def main() -> int:
    arguments = [process.to_bytes(word) for word in sys.argv[1:]]
    site = Site()
    program = site.knob(b"DOCKER")
    docker = [b"/usr/bin/sudo", program[5:].strip()] if program.startswith(b"sudo ") else [program]
    environment = process.original_environment()
    verb = arguments[0] if arguments else b""
    if verb == b"create":
        arguments[1:] = _consult(site, b"docker-create", arguments[1:]) or arguments[1:]
    elif verb == b"start":
        _consult(site, b"docker-start", [])
    elif verb == b"inspect":
        return _inspect([*docker, *arguments], environment)
    try:
        process.become([*docker, *arguments], environment)
    except OSError as error:
        process.complain(f"cannot execute {process.to_text(docker[0])}: {error.strerror}")
    return 127


def _consult(site: Site, verb: bytes, arguments: list[bytes]) -> list[bytes]:
    """A failed `create` or `start` holds the job, so wait for the daemon for as long as it takes.

    Except in a trial: we see no job ad, and most jobs there must not depend on the daemon.
    """
    timeout = _TRIAL_SECONDS if site.daemon_is_away and site.is_trial() else client.WHILE_HOOKS_RUN
    while True:
        try:
            reply = client.ask(verb, *arguments, patience=_PATIENCE_SECONDS, timeout=timeout)
        except client.Unreachable:
            if site.runs_on_failure() or site.is_trial():
                return []
            continue
        if reply.word in (protocol.OK, protocol.PASS):
            return reply.arguments
        process.complain(reply.text)
        if reply.word == protocol.HOLD:
            sys.exit(1)
        time.sleep(_PATIENCE_SECONDS)


def _inspect(argv: list[bytes], environment: dict[bytes, bytes]) -> int:
    """Hide a container that failed to start for want of our network.

    The starter holds a job whose container reports an error, but requeues one that it cannot inspect.
    """
    reader, writer = posix.pipe()  # `subprocess` would cost twice Python's own start
    child = posix.posix_spawn(argv[0], argv, environment, file_actions=[(posix.POSIX_SPAWN_DUP2, writer, 1)])
    posix.close(writer)
    with open(reader, "rb") as pipe:
        output = pipe.read()
    status = posix.waitstatus_to_exitcode(posix.waitpid(child, 0)[1])
    for line in output.splitlines():
        if line.startswith(b"DockerError") and _blames_network(line):
            process.complain(line.decode(errors="replace"))
            return 1
    sys.stdout.buffer.write(output)
    return status


def _blames_network(error: bytes) -> bool:
    name = protocol.DOCKER_NETWORK.encode()
    signs = (b"network " + name, b'plugin "' + name, b"/NetworkDriver.", b"NetworkDriver.Join")
    return protocol.HOLD_MARK.encode() not in error and any(sign in error for sign in signs)
