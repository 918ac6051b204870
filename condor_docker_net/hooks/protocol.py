"""What the hooks and the daemon agree on.

A message is a 4-byte big-endian length, then fields that each end in NUL. A request's fields are the
protocol version, a verb and its arguments; a reply's are a word and its arguments. One connection carries
one request. Arguments, ads and environments hold no NUL, so nothing needs quoting.
"""

VERSION = b"1"
SOCKET = "/run/condor_docker_net/daemon.sock"
LIBEXEC = "/usr/libexec/condor_docker_net"
ENTER_HELPER = LIBEXEC + "/enter"
RELEASE = LIBEXEC + "/release"  # changes whenever `setup` installs other code
OPT_IN = "WantDockerNet"  # in the job ad
DOCKER_NETWORK = "condor_docker_net"
DOCKER_SOCKET = "/var/run/docker.sock"
RUN_LABEL = "condor_docker_net.run"  # on a job's containers and networks, and as an option of their endpoints
GUEST_OPTION = "condor_docker_net.guest"  # on the endpoint of a container that a job starts, with its ports
REACH_LABEL = "condor_docker_net.reach"  # on a network that we closed off: "open" if the job had not done so
HOLD_MARK = "the job is held because "  # in an error of our network driver
HOOK_KEYWORD = "CONDOR_DOCKER_NET"
# With this variable set the drop-ins skip themselves, which shows the configuration as the site wrote it.
SITE_VIEW = "CONDOR_DOCKER_NET_SITE_VIEW"

HEADER_BYTES = 4
MAX_REQUEST_BYTES = 8 << 20

OK = b"ok"
PASS = b"pass"  # not ours to count: carry on as if there were no plugin
CREATE = b"create"  # the run has no namespace yet: offer one
HELPER = b"helper"  # enter through the privileged helper
REFUSED = b"refused"  # the reason follows
EVICTED = b"evicted"  # the job is being sent back to idle: wait to be killed
HOLD = b"hold"  # the job's own request is bad; the reason follows

# How something is mounted for a job.
WRITABLE, READ_ONLY, IF_POSSIBLE = "w", "r", "?"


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
