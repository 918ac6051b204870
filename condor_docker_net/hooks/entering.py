"""Acting on the daemon's leave to enter a run, for the job wrapper and for `track`."""

from . import client, protocol

_LOCAL_DOCKER = (b"", b"unix:///var/run/docker.sock", b"unix:///run/docker.sock")


def enter(reply: client.Reply, environment: dict[bytes, bytes]) -> None:
    """Its arguments are the files to see as /etc/hosts and as Docker's socket, then variables for the job."""
    if reply.descriptors:
        from . import namespace

        hosts, docker = reply.arguments[:2]
        namespace.join(reply.descriptors, hosts, docker)
    reply.connection.close()  # the daemon now checks where we are
    # Apptainer passes on only what has its prefix, and the starter uses that for a container job alone.
    prefixes = [b"", *({b"APPTAINERENV_", b"SINGULARITYENV_"} & {name[: name.find(b"_") + 1] for name in environment})]
    for entry in reply.arguments[2:]:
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
