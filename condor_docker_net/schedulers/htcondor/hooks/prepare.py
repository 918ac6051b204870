"""The plans for the two prepare hooks, which announce and admit the run, and print changes to the starter's job ad.

Any exit status but 0 holds the job, so our own failures leave through HookStatusCode instead.
"""

from ....errors import Hold
from ....wire import client, protocol
from ....wire.steps import Step, be_patient, step
from . import ad, delayed_updates, program, site_hook
from .launch import Launch, StandInNeeded

_TIMEOUT_SECONDS = 60
_PATIENCE_SECONDS = 5
_ROOM_FOR_OTHER_FACTS = 8192
_TOO_LARGE = f"the job ad is larger than {protocol.MAX_REQUEST_BYTES >> 20} MiB"
_HOLD = 1
_BACK_TO_IDLE = 300
# The drop-in lets PostCmd run when this is true, so a job's own value must never survive.
_NOT_PREPARED = b"DockerNetPrepared = false\n"
_READ_CHIRP_CONFIG = step("read", "_CONDOR_CHIRP_CONFIG")


async def plan(launch: Launch) -> list[Step]:
    job_ad = launch["stdin"] + b"\n" + launch["output"]
    return await _begin(launch, job_ad, b"PREPARE_JOB") or await _register(launch, job_ad)


async def plan_before_transfer(launch: Launch) -> list[Step]:
    job_ad = launch["stdin"] + b"\n" + launch["output"]
    return await _begin(launch, job_ad, protocol.BEFORE_TRANSFER.encode()) or await _announce(launch, job_ad)


async def _begin(launch: Launch, job_ad: bytes, kind: bytes) -> list[Step]:
    """Return the steps that read the ads and run the site's own hook of this kind, or none once that is done."""
    stage = launch["stage"]
    if not stage:
        reading = [step("read", "stdin"), step("read", "_CONDOR_MACHINE_AD"), _READ_CHIRP_CONFIG]
        return [*reading, step("note", "stage", "read"), *launch.patience(_TIMEOUT_SECONDS, _PATIENCE_SECONDS)]
    if stage == b"failed":
        return await _after_failure(launch, job_ad)
    if argv := site_hook.command(launch.site, kind, launch["stdin"]):
        if "status" not in launch:
            return [step("input", launch["stdin"]), step("run", *argv), _READ_CHIRP_CONFIG]
        if (status := int(launch["status"])) < 0:  # the starter requeues a job whose hook was killed
            killed = _verdict(_BACK_TO_IDLE, f"{argv[0].decode(errors='replace')} got signal {-status}")
            return [step("print", 1, killed + _NOT_PREPARED), step("exit", _HOLD)]
        code = ad.raw_value(launch["output"], b"HookStatusCode") or b""
        if status := min(int(code), _HOLD) if code.isdigit() else status:
            return _end(launch, b"", status)
    return []


def _is_too_large(launch: Launch, job_ad: bytes) -> bool:
    return len(job_ad) + len(launch["_CONDOR_MACHINE_AD"]) > protocol.MAX_REQUEST_BYTES - _ROOM_FOR_OTHER_FACTS


def _refusal(answer: protocol.Reply) -> bytes:
    return _verdict(answer.hold_code if answer.word == protocol.HOLD else _BACK_TO_IDLE, answer.text)


async def _announce(launch: Launch, job_ad: bytes) -> list[Step]:
    """Have the transfers counted. If that fails, they go ahead unless they are to be policed."""
    if ad.passes_through(job_ad) or launch.site.leaves_out(job_ad):
        return _end(launch, b"")
    if _is_too_large(launch, job_ad):
        return _end(launch, _verdict(Hold.AD_TOO_LARGE, _TOO_LARGE))
    try:
        answer = await launch.ask(b"stage", job_ad, launch["_CONDOR_MACHINE_AD"], launch["_CONDOR_CHIRP_CONFIG"])
    except client.Unreachable as error:
        if "patient" not in launch:
            return be_patient(_TIMEOUT_SECONDS, _PATIENCE_SECONDS)
        answer = protocol.Reply(protocol.REFUSED, [str(error).encode()])
    may_go_on = answer.word == protocol.REFUSED and (not launch.site.polices_staging() or launch.site.runs_on_failure())
    return _end(launch, b"" if may_go_on or answer.word in (protocol.OK, protocol.PASS) else _refusal(answer))


async def _register(launch: Launch, job_ad: bytes) -> list[Step]:
    slot_ad, chirp_config = launch["_CONDOR_MACHINE_AD"], launch["_CONDOR_CHIRP_CONFIG"]
    if ad.passes_through(job_ad):
        return _try_program(launch, job_ad, b"")
    if launch.site.leaves_out(job_ad):
        if "away" not in launch:
            await launch.ask(b"left-out", slot_ad)
        return _try_program(launch, job_ad, b"")
    if _is_too_large(launch, job_ad):
        return _end(launch, _verdict(Hold.AD_TOO_LARGE, _TOO_LARGE))
    try:
        answer = await launch.ask(b"prepare", job_ad, slot_ad, chirp_config)
    except client.Unreachable as error:
        if "patient" not in launch:
            return be_patient(_TIMEOUT_SECONDS, _PATIENCE_SECONDS)
        reason = str(error)
    else:
        if answer.word in (protocol.OK, protocol.PASS):
            return _try_program(launch, job_ad, b"".join(answer.arguments))
        if answer.word in (protocol.HOLD, protocol.EVICTED):
            return _end(launch, _refusal(answer))
        reason = answer.text
    if not launch.site.runs_on_failure():
        return _end(launch, _verdict(_BACK_TO_IDLE, reason))
    if launch.by_stand_in:
        delayed_updates.name_gap(chirp_config, job_ad, reason)
        return _end(launch, b"")
    if "uncounted" in launch:  # leave it to the stand-in: root must not connect to an unchecked address
        raise StandInNeeded(reason)
    return [step("wait", _TIMEOUT_SECONDS, 0), step("note", "uncounted", "yes")]


def _try_program(launch: Launch, job_ad: bytes, changes: bytes) -> list[Step]:
    if launch.by_stand_in or not (path := program.path(launch.site, job_ad)):
        return _end(launch, changes)
    return [step("note", "changes", changes), step("trial", path), *_end(launch, changes)]


async def _after_failure(launch: Launch, job_ad: bytes) -> list[Step]:
    if launch["step"] != b"trial":
        return _end(launch, _verdict(_BACK_TO_IDLE, f"the prepare hook failed: {launch.failure}"))
    path = program.path(launch.site, job_ad)
    if not path or launch.errno not in program.LASTING or launch.by_stand_in:
        return _end(launch, launch["changes"])
    reason = program.complaint(path, launch.errno)
    answer = await launch.ask(b"unexecutable", reason.encode())
    return _end(launch, program.as_precmd(path) if answer.word == protocol.OK else _verdict(Hold.UNEXECUTABLE, reason))


def _verdict(code: int, reason: str) -> bytes:
    return f"HookStatusCode = {code:d}\nHookStatusMessage = {ad.quote(reason)}\n".encode()


def _end(launch: Launch, changes: bytes, status: int = 0) -> list[Step]:
    """Return the steps that print the site hook's output, then our changes, which thus win, and exit."""
    lines = (launch["output"] + b"\n" + _NOT_PREPARED + changes).split(b"\n")
    return [step("print", 1, b"".join(line + b"\n" for line in lines if line.strip())), step("exit", status)]
