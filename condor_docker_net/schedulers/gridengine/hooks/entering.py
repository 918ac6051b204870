"""The wrapper's child, which has the daemon set the run up, enters it, and becomes the shepherd."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping

from ....kernel.system import opened
from ....launcher import entry_steps
from ....launcher.twin import Twin
from ....wire import client, protocol
from ....wire.steps import WHILE_HOOKS_RUN
from . import spool
from .site import Site

_PATIENCE_SECONDS = 10  # for a daemon that is being restarted
_PAUSE_SECONDS = 5  # before a job goes back, as it may be sent here again until the next load report


@contextlib.contextmanager
def as_root() -> Iterator[None]:
    """Act as root. Otherwise we are the cluster's admin user, who can write the spool even on NFS."""
    admin = os.geteuid()
    os.seteuid(0)
    try:
        yield
    finally:
        os.seteuid(admin)


def ask(verb: bytes, *arguments: bytes, patience: float, timeout: float) -> protocol.Reply:
    """Ask the daemon. Its absence is a refusal."""
    try:
        with as_root():
            return client.ask(verb, *arguments, patience=patience, timeout=timeout)
    except client.Unreachable as error:
        return protocol.Reply(protocol.REFUSED, [str(error).encode()])


def become_shepherd(site: Site, environment: Mapping[bytes, bytes], counted: int) -> int:
    """Return only if the job must not start, with the exit status. Writes a byte to `counted` if there is a run."""
    config, variables = spool.read("config"), spool.pairs(spool.read("environment"))
    task = spool.parallel_task()
    is_remote = bool(task) and not os.path.exists("../config")  # the job's own shepherd is on another host
    facts = config, task, b"remote" * is_remote, variables.get(b"RESTARTED", b"")[:9]
    reply = ask(b"shepherd-start", *facts, patience=_PATIENCE_SECONDS, timeout=WHILE_HOOKS_RUN)
    if reply.word == protocol.OK:
        os.write(counted, b"!")
        try:
            _enter(reply, variables)
        except OSError as error:
            reply = ask(b"shepherd-failed", f"cannot enter the run: {error}".encode(), patience=0, timeout=30)
    if reply.word == protocol.HOLD:
        spool.fail(spool.JOB_ERROR, reply.text.encode())
        return spool.JOB_ERROR
    # A parallel task that fails takes its whole job with it, and the work that this has done.
    may_go_uncounted = reply.word == protocol.REFUSED and (site.runs_on_failure or task)
    if reply.word not in (protocol.OK, protocol.PASS) and not may_go_uncounted:
        spool.fail(spool.TRY_AGAIN, reply.text.encode())
        time.sleep(0 if signal.SIGTSTP in signal.sigpending() else _PAUSE_SECONDS)
        return spool.TRY_AGAIN
    spool.write("exit_status", b"")
    program, *arguments = map(os.fsencode, site.shepherd)
    try:
        os.execve(program, [b"sge_shepherd-" + spool.pairs(config).get(b"job_id", b""), *arguments], environment)
    except OSError as error:
        reason = f"cannot execute {site.shepherd[0]}: {error.strerror}".encode()
    ask(b"shepherd-failed", reason, patience=0, timeout=30)
    spool.fail(spool.TRY_AGAIN, reason)
    time.sleep(_PAUSE_SECONDS)
    return spool.TRY_AGAIN


def _enter(reply: protocol.Reply, variables: Mapping[bytes, bytes]) -> None:
    # A job on the node's network still needs its own mounts: `qlogin` gets none of the variables.
    with as_root(), opened("/proc/self/ns/net") as own:
        twin, reply = Twin([], {}), reply._replace(descriptors=reply.descriptors or [own])
        twin.descriptors = reply.descriptors
        twin.perform(entry_steps.mounts(reply))
    spool.append("environment", b"".join(entry + b"\n" for _, entry in entry_steps.variables(reply, variables)))
