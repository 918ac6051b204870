"""Acting on the daemon's leave to enter a run, for the job wrapper and for `track`."""

from . import client, protocol

_LOCAL_DOCKER = (b"", b"unix:///var/run/docker.sock", b"unix:///run/docker.sock")


def enter(reply: client.Reply, environment: dict[bytes, bytes]) -> None:
    """Its arguments are each mount's kind, source and target; an empty one; then variables for the job."""
    divide = reply.arguments.index(b"") if reply.arguments else 0
    if reply.descriptors:
        from . import namespace

        namespace.join(reply.descriptors, [reply.arguments[start : start + 3] for start in range(0, divide, 3)])
    reply.connection.close()  # the daemon now checks where we are
    # Apptainer passes on only what has its prefix, and the starter uses that for a container job alone.
    prefixes = [b"", *({b"APPTAINERENV_", b"SINGULARITYENV_"} & {name[: name.find(b"_") + 1] for name in environment})]
    for entry in reply.arguments[divide + 1 :]:
        name, _, value = entry.partition(b"=")
        if name != b"DOCKER_HOST":
            environment.update({prefix + name: value for prefix in prefixes})
        elif not environment.get(b"DOCKER_CONTEXT") and environment.get(name, b"") in _LOCAL_DOCKER:
            environment[name] = value


def through_helper(argv: list[bytes], environment: dict[bytes, bytes]) -> tuple[list[bytes], dict[bytes, bytes]]:
    """Executing a file with a capability strips variables and caps the stack; the helper restores both."""
    import resource

    stack = str(resource.getrlimit(resource.RLIMIT_STACK)[0]).encode()
    hidden = {b"_" + name: value for name, value in environment.items()}
    return [protocol.ENTER_HELPER.encode(), stack, *argv], hidden
