"""The protocol of the daemon's socket, and the names that the hooks and the daemon share.

A message is a 4-byte big-endian length, then fields that each end in NUL. A request's fields are the
protocol version, a verb and its arguments; a reply's are a word and its arguments. One connection carries
one request. Arguments, ads and environments hold no NUL, so nothing needs quoting.

The launcher has one verb, `launch`. Its arguments are facts, each a name and a value. The reply's word is `steps`,
and each step follows as the number of its words and then those words.
"""

import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

VERSION = b"1"
SOCKET = "/run/condor_docker_net/daemon.sock"
LIBEXEC = "/usr/libexec/condor_docker_net"
ENTER_HELPER = LIBEXEC + "/enter"
STAND_IN = LIBEXEC + "/stand-in"
STAGE = "/run/condor_docker_net/stage"  # an empty folder, which the launcher uses for temporary mounts
RELEASE = LIBEXEC + "/release"  # changes whenever `setup` installs other code
OPT_IN = "WantDockerNet"  # in the job ad
# What a slot requires of a job. In a trial, only of those that opt in.
GATE = (
    "MY.DockerNetRemoving =!= true && ((MY.DockerNetAcceptsJobs =?= true && MY.DockerNetServes =!= false) || "
    f"(MY.DockerNetOptIn =?= true && (TARGET.{OPT_IN} ?: false) =?= false))"
)
DOCKER_NETWORK = "condor_docker_net"
DOCKER_SOCKET = "/var/run/docker.sock"
RUN_LABEL = "condor_docker_net.run"  # on a job's containers and networks, and as an option of their endpoints
GUEST_OPTION = "condor_docker_net.guest"  # on the endpoint of a container that a job starts, with its ports
REACH_LABEL = "condor_docker_net.reach"  # on a network that we made internal: "open" if the job had not
HOLD_MARK = "the job is held because "  # in an error of our network driver
HOOK_KEYWORD = "CONDOR_DOCKER_NET"
BEFORE_TRANSFER = "PREPARE_JOB_BEFORE_TRANSFER"
SITE_HOOKS = ("UPDATE_JOB_INFO", "JOB_EXIT")  # those that we only pass on
# With this variable set the drop-ins skip themselves, which shows the configuration as the site wrote it.
SITE_VIEW = "CONDOR_DOCKER_NET_SITE_VIEW"

HEADER_BYTES = 4
MAX_REQUEST_BYTES = 8 << 20

OK = b"ok"
STEPS = b"steps"
PASS = b"pass"  # not ours to count: carry on as if there were no plugin
CREATE = b"create"  # the run has no namespace yet: offer one
HELPER = b"helper"  # enter through ENTER_HELPER, the copy of the launcher that has a capability
REFUSED = b"refused"  # the reason follows
EVICTED = b"evicted"  # the job is being sent back to idle: wait to be killed
HOLD = b"hold"  # the job's own request is bad; the reason follows

# How something is mounted for a job.
WRITABLE, READ_ONLY, IF_POSSIBLE = "w", "r", "?"


class Reply(NamedTuple):
    word: bytes
    arguments: Sequence[bytes] = ()
    descriptors: Sequence[int] = ()  # the daemon closes its own once they are sent
    after: Callable[[], None] | None = None  # the daemon calls this when the client has hung up
    connection: socket.socket | None = None  # a client's, which stays open for as long as the reply lives
    hold_code: int = 1  # with HOLD, for the plans inside the daemon

    @property
    def text(self) -> str:
        return b" ".join(self.arguments).decode(errors="replace")


def encode(*fields: bytes) -> bytes:
    if any(b"\0" in field for field in fields):
        raise ValueError("a field holds a NUL byte")
    body = b"".join(field + b"\0" for field in fields)
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def body_length(header: bytes) -> int:
    return int.from_bytes(header[:HEADER_BYTES], "big")


def decode(body: bytes) -> list[bytes]:
    if not body.endswith(b"\0"):
        raise ValueError("the message does not end in a NUL byte")
    return body[:-1].split(b"\0")


def join_steps(steps: list[list[bytes]]) -> list[bytes]:
    return [field for step in steps for field in (b"%d" % len(step), *step)]


def split_steps(fields: list[bytes]) -> list[list[bytes]]:
    steps, start = [], 1
    while start < len(fields):
        end = start + int(fields[start - 1])
        steps.append(fields[start:end])
        start = end + 1
    return steps
