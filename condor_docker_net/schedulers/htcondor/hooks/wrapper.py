"""The plan for USER_JOB_WRAPPER: enters the run's namespace and executes the job.

HTCondor takes the wrapper's exit for the job's, so on our own failures it never just exits.
"""

import os

from ....launcher import entry_steps, ssh
from ....wire import client, protocol
from ....wire.steps import WHILE_HOOKS_RUN, Step, be_patient, complain, step
from . import ad
from .launch import Launch

_PATIENCE_SECONDS = 3
_MAX_OFFERS = 10
_VARIABLES = (b"_CHIRP_DELAYED_UPDATE_PREFIX=", b"_CONDOR_JOB_PIDS=", *entry_steps.VARIABLES)
_PATIENTLY = be_patient(WHILE_HOOKS_RUN, _PATIENCE_SECONDS)
_PAUSE = step("sleep", _PATIENCE_SECONDS)


async def plan(launch: Launch) -> list[Step]:
    if not launch["stage"]:
        looking = [step("getenv", prefix) for prefix in _VARIABLES]
        return [*looking, step("note", "stage", "enter"), *launch.patience(WHILE_HOOKS_RUN, _PATIENCE_SECONDS)]
    # A failed condor_ssh_to_job session may exit; it must not take the job with it.
    is_session = os.path.basename(launch["first"]) == b"sshd" and bool(launch.environment.get(b"_CONDOR_JOB_PIDS"))
    try:
        if launch["stage"] == b"failed":
            return await _after_failure(launch, _become(launch, "exec"), may_exit=is_session)
        answer = await launch.ask(b"enter", b"session" if is_session else b"job")
    except client.Unreachable as error:
        return _without_daemon(launch, str(error), is_session)
    if answer.word == protocol.CREATE:
        if len(launch.all("offered")) >= _MAX_OFFERS and not is_session:
            return await _report(launch, "the daemon did not take the job's namespace", _become(launch, "exec"))
        return [step("sleep", int("offered" in launch)), step("note", "offered", "yes"), step("offer")]
    if answer.word not in (protocol.OK, protocol.PASS, protocol.HELPER):
        return _not_let_in(answer.word, answer.text, may_exit=is_session)
    steps = entry_steps.mounts(answer)
    if is_session and answer.descriptors[1:]:  # the second is a user namespace
        steps += ssh.for_server()
    steps += entry_steps.variables(answer, launch.environment)
    return [*steps, *_become(launch, "escalate" if answer.word == protocol.HELPER else "exec")]


async def with_capability(launch: Launch) -> list[Step]:
    """Return the steps for `enter`, the launcher's privileged copy, which a wrapper or `track` has executed."""
    if launch["stage"] == b"failed":
        return await _after_failure(launch, [step("exec")], may_exit=False)
    answer = await launch.ask(b"join")
    if answer.word != protocol.OK:
        return await _report(launch, answer.text, [step("exec")])
    return [*entry_steps.mounts(answer), step("exec")]


def _become(launch: Launch, how: str) -> list[Step]:
    """Return the steps that undo our drop-in's changes to the environment and run the job, in the site's wrapper."""
    steps = []
    if (name := b"_CHIRP_DELAYED_UPDATE_PREFIX") in launch.environment:
        steps.append(step("putenv", name + b"=" + launch.site.knob(name[1:])))
    if wrapper := launch.site.knob(b"USER_JOB_WRAPPER"):
        return [*steps, step(how, wrapper)]
    return [*steps, step("unsetenv", "_CONDOR_WRAPPER_ERROR_FILE"), step(how)]


def _without_daemon(launch: Launch, reason: str, is_session: bool) -> list[Step]:
    if "_CONDOR_JOB_AD" not in launch:
        return [step("read", "_CONDOR_JOB_AD")]
    job_ad = launch["_CONDOR_JOB_AD"]
    is_ours = not ad.passes_through(job_ad) and not launch.site.leaves_out(job_ad)
    if launch["stage"] == b"failed":
        return [] if is_ours else [complain(f"cannot {launch.failure}"), step("exit", 127)]
    if is_ours and "patient" not in launch:
        return _PATIENTLY
    if not is_ours or launch.site.runs_on_failure():
        return _become(launch, "exec")
    return [complain(reason), step("exit", 1)] if is_session else []


def _not_let_in(word: bytes, reason: str, *, may_exit: bool) -> list[Step]:
    if may_exit:
        return [complain(reason), step("exit", 1)]
    if word == protocol.REFUSED:  # the daemon is busy, or is being replaced
        return [_PAUSE]
    return [complain(reason), step("sleep", WHILE_HOOKS_RUN)]  # the daemon is having the job evicted or held


async def _after_failure(launch: Launch, uncounted: list[Step], *, may_exit: bool) -> list[Step]:
    if may_exit:
        return [complain(f"cannot {launch.failure}"), step("exit", 1)]
    if launch["step"] != b"exec":
        return await _report(launch, f"the job wrapper failed: {launch.failure}", uncounted)
    program = launch["object"] or launch["first"]
    answer = await launch.ask(b"exec-failed", program, launch["errno"])
    reason = f"cannot execute {program.decode(errors='replace')}: {os.strerror(launch.errno)}"
    if answer.word == protocol.PASS:  # no job of ours
        return [complain(reason), step("exit", 127)]
    return _not_let_in(answer.word, reason, may_exit=False)


async def _report(launch: Launch, reason: str, uncounted: list[Step]) -> list[Step]:
    answer = await launch.ask(b"failed", reason.encode())
    if answer.word == protocol.PASS:
        return uncounted
    return _not_let_in(answer.word, reason, may_exit=answer.word == protocol.REFUSED and not launch.by_stand_in)
