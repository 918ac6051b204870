"""Maps each of the launcher's names to its plan, for the daemon and for the stand-in."""

import sys
from collections.abc import Awaitable, Callable

from ....wire import client, protocol
from ....wire.steps import Step, complain, step
from . import docker, finish, prepare, site_hook, wrapper
from .launch import Launch
from .site import Site

BEFORE_TRANSFER = site_hook.role_of(protocol.BEFORE_TRANSFER)
PLANS: dict[str, Callable[[Launch], Awaitable[list[Step]]]] = {
    "prepare": prepare.plan,
    "wrapper": wrapper.plan,
    "enter": wrapper.with_capability,
    "finish": finish.plan,
    "docker": docker.plan,
    **dict.fromkeys(map(site_hook.role_of, protocol.SITE_HOOKS), site_hook.plan),
    BEFORE_TRANSFER: prepare.plan_before_transfer,
}


async def plan(launch: Launch) -> list[Step]:
    role = launch["role"].decode(errors="replace")
    if role not in PLANS:
        return [complain(f"the launcher does nothing under the name {role!r}"), step("exit", 2)]
    return await PLANS[role](launch)


def main() -> int:
    """Be the stand-in, which runs a plan when the daemon does not: read the facts on stdin, and print the steps."""

    async def ask(*request: bytes) -> protocol.Reply:
        if "refused" in launch:
            return protocol.Reply(protocol.REFUSED, [launch["refused"]])
        raise client.Unreachable(launch["away"].decode(errors="replace"))

    launch = Launch(protocol.decode(sys.stdin.buffer.read()), Site(None), ask)
    try:
        plan(launch).send(None)  # nothing waits here, so this needs no event loop
    except StopIteration as done:
        reply = protocol.encode(protocol.STEPS, *protocol.join_steps(done.value))
        sys.stdout.buffer.write(reply[protocol.HEADER_BYTES :])
    return 0
