"""USER_JOB_WRAPPER: enters the run's namespace and becomes the job.

HTCondor takes our exit for the job's, so on our own failures we never just exit.
"""

import posix
import sys
import time

from . import ad, client, entering, process, protocol
from .site import Site

_PATIENCE_SECONDS = 3


def main() -> int:
    argv = [process.to_bytes(word) for word in sys.argv[1:]]
    environment = process.original_environment()
    # A failed condor_ssh_to_job session may exit; it must not take the job with it.
    is_session = argv[0].rpartition(b"/")[2] == b"sshd" and bool(environment.get(b"_CONDOR_JOB_PIDS"))
    try:
        site = Site()
        argv = _as_the_site_would(site, argv, environment)
        word, reason = _connect(site, environment, is_session)
    except Exception as error:
        word, reason = _report(f"the job wrapper failed: {error}", is_session)
    if word not in (protocol.OK, protocol.PASS, protocol.HELPER):
        process.complain(reason)
        while not is_session:
            time.sleep(3600)  # the daemon is having us evicted or held
        return 1
    if word == protocol.HELPER:
        argv, environment = entering.through_helper(argv, environment)
    try:
        process.become(argv, environment)
    except OSError as error:
        return cannot_execute(argv[0], error.errno or 0)


def _as_the_site_would(site: Site, argv: list[bytes], environment: dict[bytes, bytes]) -> list[bytes]:
    """Undo what our drop-in did to the job's environment, and put the site's own wrapper in front."""
    if b"_CHIRP_DELAYED_UPDATE_PREFIX" in environment:
        environment[b"_CHIRP_DELAYED_UPDATE_PREFIX"] = site.knob(b"CHIRP_DELAYED_UPDATE_PREFIX")
    if wrapper := site.knob(b"USER_JOB_WRAPPER"):
        return [wrapper, *argv]
    environment.pop(b"_CONDOR_WRAPPER_ERROR_FILE", None)
    return argv


def _connect(site: Site, environment: dict[bytes, bytes], is_session: bool) -> tuple[bytes, str]:
    job_ad = ad.read(environment.get(b"_CONDOR_JOB_AD"))
    if ad.passes_through(job_ad) or (site.daemon_is_away and site.leaves_out(job_ad)):
        return protocol.PASS, ""
    role = b"job"
    if is_session:
        # Where this socket is, the starter itself makes the session's shell, in the job's container.
        handed_over = posix.access(environment.get(b"_CONDOR_SCRATCH_DIR", b"") + b"/.docker_sock", posix.F_OK)
        role = b"container-session" if handed_over else b"session"
    failure = ""
    while True:
        try:
            reply = client.ask(b"enter", role, patience=_PATIENCE_SECONDS, timeout=client.WHILE_HOOKS_RUN)
        except client.Unreachable as error:
            if site.runs_on_failure() or site.leaves_out(job_ad):
                return protocol.PASS, ""
            if is_session:
                return protocol.REFUSED, str(error)
            continue
        if reply.word == protocol.CREATE:
            if failure:
                return _report(failure, is_session)
            failure = _offer_namespace()
        elif reply.word == protocol.REFUSED and not is_session:
            time.sleep(_PATIENCE_SECONDS)  # the daemon is busy, or is being replaced
        else:
            break
    if reply.word in (protocol.OK, protocol.HELPER):
        entering.enter(reply, environment)
    return reply.word, reply.text


def _offer_namespace() -> str:
    """Returns what went wrong. A child makes the namespace, so that we are then still on the node's network."""
    from . import namespace

    reader, writer = posix.pipe()
    child = posix.fork()
    if not child:
        try:
            namespace.create()
            reply = client.ask(b"offer", patience=_PATIENCE_SECONDS)
            if reply.word != protocol.OK:
                posix.write(writer, reply.text.encode())
        except client.Unreachable:
            pass  # the parent asks again
        except Exception as error:
            posix.write(writer, f"cannot make a namespace: {error}".encode())
        finally:
            posix._exit(0)
    posix.close(writer)
    with open(reader, "rb") as file:
        failure = file.read()
    posix.waitpid(child, 0)
    return failure.decode()


def _report(reason: str, is_session: bool) -> tuple[bytes, str]:
    if is_session:
        return protocol.REFUSED, reason
    while (
        word := client.ask(b"failed", process.to_bytes(reason[:500]), patience=float("inf")).word
    ) == protocol.REFUSED:
        time.sleep(_PATIENCE_SECONDS)
    return word, reason


def cannot_execute(program: bytes, number: int) -> int:
    """Without a wrapper HTCondor holds such a job. The daemon asks the access point to."""
    process.complain(f"cannot execute {process.to_text(program)}: {posix.strerror(number)}")
    try:  # noqa: SIM105
        client.ask(b"exec-failed", program, str(number).encode(), patience=_PATIENCE_SECONDS)
    except client.Unreachable:
        pass
    return 127
