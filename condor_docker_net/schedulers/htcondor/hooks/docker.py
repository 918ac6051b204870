"""The plan for DOCKER: runs the starter's docker command, with our network and cgroup parent added to `create`."""

from ....wire import client, protocol
from ....wire.steps import WHILE_HOOKS_RUN, Step, be_patient, complain, step
from .launch import Launch

_PATIENCE_SECONDS = 3
_TRIAL_SECONDS = 30  # systemd's socket accepts even while the daemon cannot start


async def plan(launch: Launch) -> list[Step]:
    if launch["stage"] == b"failed":
        return [complain(f"cannot {launch.failure}"), step("exit", 127)]
    program = launch.site.knob(b"DOCKER")
    docker = [b"/usr/bin/sudo", program[5:].strip()] if program.startswith(b"sudo ") else [program]
    if launch["first"] == b"inspect":
        return _inspected(launch) if "status" in launch else [step("run", *docker)]
    if launch["first"] not in (b"create", b"start"):
        return [step("exec", *docker)]
    if "patient" not in launch:
        timeout = _TRIAL_SECONDS if "away" in launch and launch.site.leaves_some_out() else WHILE_HOOKS_RUN
        return [step("take-arguments"), *be_patient(timeout, _PATIENCE_SECONDS)]
    return await _consult(launch, docker)


async def _consult(launch: Launch, docker: list[bytes]) -> list[Step]:
    """Ask the daemon about a `create` or `start`, and run it. A failure would hold the job, so wait for the daemon."""
    verb, *arguments = launch.all("argument")
    try:
        answer = await (launch.ask(b"docker-create", *arguments) if verb == b"create" else launch.ask(b"docker-start"))
    except client.Unreachable:
        goes_on = launch.site.runs_on_failure() or launch.site.leaves_some_out()  # we see no ad to tell which
        return [step("exec", *docker, verb, *arguments)] if goes_on else []
    if answer.word in (protocol.OK, protocol.PASS):
        return [step("exec", *docker, verb, *(answer.arguments or arguments))]
    then = step("exit", 1) if answer.word == protocol.HOLD else step("sleep", _PATIENCE_SECONDS)
    return [complain(answer.text), then]


def _inspected(launch: Launch) -> list[Step]:
    """Fail `inspect` for a container that our network failed, so that the starter requeues the job, not holds it."""
    for line in launch["output"].splitlines():
        if line.startswith(b"DockerError") and _blames_network(line):
            return [complain(line.decode(errors="replace")), step("exit", 1)]
    return [step("print", 1, launch["output"]), step("exit", launch["status"])]


def _blames_network(error: bytes) -> bool:
    name = protocol.DOCKER_NETWORK.encode()
    signs = (b"network " + name, b'plugin "' + name, b"/NetworkDriver.", b"NetworkDriver.Join")
    return protocol.HOLD_MARK.encode() not in error and any(sign in error for sign in signs)
