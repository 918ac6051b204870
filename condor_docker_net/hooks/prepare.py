"""HOOK_PREPARE_JOB: registers the run, and prints the daemon's changes to the starter's job ad.

Any exit status but 0 holds the job, so our own failures leave through HookStatusCode instead.
"""

import posix
import sys

from . import ad, client, process, protocol
from .site import Site

_PATIENCE_SECONDS = 5
_HOLD = 1
_BACK_TO_IDLE = 300
# The drop-in lets PostCmd run when this is true, so a job's own value must never survive.
_NOT_PREPARED = b"DockerNetPrepared = false\n"


def main() -> int:
    changes = b""
    try:
        job_ad = sys.stdin.buffer.read()
        site = Site()
        if site.hook(b"PREPARE_JOB", job_ad):
            status, changes = _run_site_hook(site, job_ad)
            if status:
                _say(changes + _NOT_PREPARED)
                return status
        changes += _NOT_PREPARED + _register(site, job_ad + b"\n" + changes)
    except Exception as error:
        changes += _verdict(_BACK_TO_IDLE, f"the prepare hook failed: {error!r}")
    _say(changes)
    return 0


def _run_site_hook(site: Site, job_ad: bytes) -> tuple[int, bytes]:
    """Its output, and a status that is not 0 if it stops the job."""
    import subprocess

    from .site_hook import command

    argv = command(site, b"PREPARE_JOB", job_ad)
    done = subprocess.run(argv, input=job_ad, stdout=subprocess.PIPE, env=process.original_environment())
    output = done.stdout + b"\n"
    if done.returncode < 0:  # the starter requeues a job whose hook was killed
        return _HOLD, _verdict(_BACK_TO_IDLE, f"{process.to_text(argv[0])} got signal {-done.returncode}")
    code = ad.raw_value(output, b"HookStatusCode") or b""
    return (min(int(code), _HOLD) if code.isdigit() else done.returncode), output


def _register(site: Site, job_ad: bytes) -> bytes:
    if ad.passes_through(job_ad):
        return b""
    slot_ad = ad.read(posix.environ.get(b"_CONDOR_MACHINE_AD"))
    if site.leaves_out(job_ad):
        try:  # noqa: SIM105
            client.ask(b"left-out", slot_ad, timeout=_PATIENCE_SECONDS)
        except client.Unreachable:
            pass
        return b""
    chirp_config = ad.read(posix.environ.get(b"_CONDOR_CHIRP_CONFIG"))
    if len(job_ad) + len(slot_ad) > protocol.MAX_REQUEST_BYTES - 4096:
        return _verdict(_HOLD, f"the job ad is larger than {protocol.MAX_REQUEST_BYTES >> 20} MiB")
    try:
        reply = client.ask(b"prepare", job_ad, slot_ad, chirp_config, patience=_PATIENCE_SECONDS)
    except client.Unreachable as error:
        reason = str(error)
    else:
        if reply.word in (protocol.OK, protocol.PASS):
            return b"".join(reply.arguments)
        if reply.word == protocol.HOLD:
            return _verdict(_HOLD, reply.text)
        if reply.word == protocol.EVICTED:
            return _verdict(_BACK_TO_IDLE, reply.text)
        reason = reply.text
    if not site.runs_on_failure():
        return _verdict(_BACK_TO_IDLE, reason)
    from .uncounted import name_gap

    name_gap(chirp_config, job_ad, reason)
    return b""


def _verdict(code: int, reason: str) -> bytes:
    return f"HookStatusCode = {code}\nHookStatusMessage = {ad.quote(reason)}\n".encode()


def _say(changes: bytes) -> None:
    sys.stdout.buffer.write(b"".join(line + b"\n" for line in changes.split(b"\n") if line.strip()))
