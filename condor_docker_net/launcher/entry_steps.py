"""Builds the launcher's steps for entering a run, for the job wrapper and for `track`.

They come from the daemon's reply. Its arguments are each mount's kind, source and target, then an empty one, then the
job's environment variables. Its descriptors are the network namespace and, if there is one, its user namespace.
"""

from collections.abc import Mapping

from ..kernel.syscalls import CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWUSER, MS_REC, MS_SLAVE, READ_ONLY_DATA
from ..wire import protocol
from ..wire.steps import Step, optional, step
from . import ssh

_APPTAINER = (b"APPTAINERENV_", b"SINGULARITYENV_")
VARIABLES = (b"DOCKER_HOST=", b"DOCKER_CONTEXT=", *_APPTAINER)  # prefixes of the entries that `variables` needs
_LOCAL_DOCKER = (b"", b"unix:///var/run/docker.sock", b"unix:///run/docker.sock")


def mounts(reply: protocol.Reply) -> list[Step]:
    """Return the steps that enter the namespaces and make the job's mounts. The later exec drops all capabilities."""
    if not reply.descriptors:
        return []
    steps = [step("setns", 0, CLONE_NEWNET), step("unshare", CLONE_NEWNS)]
    if reply.descriptors[1:]:
        steps = [step("setns", 1, CLONE_NEWUSER), *steps, *ssh.for_client()]
    else:  # as the kernel does in a user namespace: the node's mounts arrive, and ours stay here
        steps.append(step("mount", "none", "/", MS_REC | MS_SLAVE))
    # A sysfs shows the interfaces of the namespace that mounted it. Keep the node's /sys, which has submounts.
    steps += optional(
        step("mount", "sysfs", protocol.STAGE, READ_ONLY_DATA),
        *(step("attach", protocol.STAGE + path, "/sys" + path, 0) for path in ("/class/net", "/devices/virtual/net")),
        step("unmount", protocol.STAGE),
    )
    for start in range(0, reply.arguments.index(b""), 3):
        kind, source, target = reply.arguments[start : start + 3]
        attach = step("attach", source, target, int(kind == protocol.READ_ONLY.encode()))
        steps += optional(attach) if kind == protocol.IF_POSSIBLE.encode() else [attach]
    return steps


def variables(reply: protocol.Reply, environment: Mapping[bytes, bytes]) -> list[Step]:
    # Apptainer passes on only what has its prefix, and the starter uses that for a container job alone.
    prefixes = [b"", *(prefix for prefix in _APPTAINER if any(name.startswith(prefix) for name in environment))]
    has_own_docker = environment.get(b"DOCKER_CONTEXT") or environment.get(b"DOCKER_HOST", b"") not in _LOCAL_DOCKER
    steps = []
    for entry in reply.arguments[reply.arguments.index(b"") + 1 :] if reply.arguments else ():
        if not entry.startswith(b"DOCKER_HOST="):
            steps += [step("putenv", prefix + entry) for prefix in prefixes]
        elif not has_own_docker:
            steps.append(step("putenv", entry))
    return steps
