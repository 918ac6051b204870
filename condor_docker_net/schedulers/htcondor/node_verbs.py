"""The verbs that concern no single run: the launcher's, which runs a hook's plan, and the startd cron job's."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ... import __version__, attributes
from ...core import Core, Handle, Node, NodeNetwork, Peer, Reply, Verbs, health, refusal, reply
from ...errors import Error
from ...settings import ads, policy
from ...settings.knobs import Settings
from ...wire import protocol
from .hooks import program, roles
from .hooks.launch import Launch, StandInNeeded
from .hooks.site import Site

_FOR_HOOKS = re.compile(
    "|".join(program.KNOBS)
    + r"|DOCKER|DOCKER_NET_(ON_FAILURE|OPT_IN|ENABLE|ENFORCE|STAGING)|CHIRP_DELAYED_UPDATE_PREFIX"
    r"|STARTER_(DEFAULT_)?JOB_HOOK_KEYWORD|\w+_HOOK_(PREPARE_JOB|UPDATE_JOB_INFO|JOB_EXIT)\w*"
)
_Sample = tuple[Any, ...]
# Each slot that has had a job, with its latest sample and that sample's lines. The cron job asks more often than
# jobs are sampled.
_shown: dict[str, tuple[_Sample, str]] = {}


def _site_knobs(node: Node) -> list[bytes]:
    """Return the site's knobs that hooks need, as names and values in turn."""
    if not node.config.site:
        raise Error("the configuration has not been read")
    return [os.fsencode(text) for knob in node.config.matching(_FOR_HOOKS).items() for text in knob]


async def site(core: Core, peer: Peer) -> Reply:
    """Serve the hooks of jobs that began under an earlier release."""
    return Reply(protocol.OK, _site_knobs(core.node))


async def launch(handle: Handle, core: Core, peer: Peer, *facts: bytes) -> Reply:
    """Run the plan of a launcher's role, which asks the other verbs in the launcher's name."""
    last = reply()  # a plan asks nothing more after an answer with descriptors

    async def ask(*request: bytes) -> Reply:
        nonlocal last
        return (last := await handle(core, peer, *request))

    if (role := b"".join(facts[1:2])) in (b"prepare", roles.BEFORE_TRANSFER.encode()):
        async with core.node.config_lock:  # a job that starts after condor_reconfig gets the new settings
            pass
    knobs = [] if role in (b"finish", b"enter") else _site_knobs(core.node)
    try:
        steps = await roles.plan(Launch(facts, Site(knobs), ask))
    except StandInNeeded as reason:
        return refusal(str(reason))
    except BaseException as error:
        for descriptor in last.descriptors:
            os.close(descriptor)
        if isinstance(error, ValueError):  # a fact that is missing, or is no number
            return refusal(f"bad request: {error}")
        raise
    return last._replace(word=protocol.STEPS, arguments=protocol.join_steps(steps))


async def machine(core: Core, peer: Peer) -> Reply:
    """Reply with the problems, the version, what matchmaking needs, and a word that changes whenever a job ends."""
    problems, network = "; ".join(await health.problems(core)), core.node.shared(NodeNetwork)
    way = _lines({"DockerNetEnter": network.way_in.name, "DockerNetEnterReason": network.way_in.reason})
    settings = core.node.settings
    offers = policy.for_machine_ad(settings, network.abilities) if settings.enable else _while_disabled(settings)
    return reply(problems, __version__, way + offers, str(core.ended["runs"]))


def _while_disabled(settings: Settings) -> str:
    """Keep away the jobs that ask for us, or for a device that only we could give them."""
    wishes = [f"TARGET.{protocol.OPT_IN}", *(f"(TARGET.Request{name} > 0)" for name in settings.devices)]
    return f"{policy.SERVES} = {' && '.join(f'{wish} =!= true' for wish in wishes)}\n"


def _lines(values: Mapping[str, attributes.Value]) -> str:
    return "".join(f"{name} = {ads.expression(value)}\n" for name, value in values.items())


async def slots(core: Core, peer: Peer) -> Reply:
    """Reply with the node's rates, and then each slot's name and attributes."""
    states = [run.state for run in core.running() if run.state.sampled]
    ways = [sum(state.rates[direction] for state in states if state.rates) for direction in (0, 1)]
    sums = {"Total" + name: value for name, value in zip(attributes.RATES, (*ways, sum(ways)), strict=True)}
    samples = {each.spec.job.slot: (each.spec.job, each.usage, each.rates, each.sampled) for each in states}
    # The startd keeps an attribute until it is overwritten, so a slot whose job has gone gets blanks.
    blanks = _lines(dict.fromkeys(each.name for each in attributes.SLOT))
    _shown.update(dict.fromkeys(_shown.keys() - samples.keys(), ((), blanks)))
    for slot, sample in samples.items():
        if slot not in _shown or _shown[slot][0] != sample:
            _shown[slot] = sample, _lines(attributes.for_slot_ad(*sample))
    return reply(_lines(sums), *(text for slot, (_, lines) in _shown.items() for text in (slot, lines)))


VERBS: Verbs = {"site": (site, 0), "machine": (machine, 0), "slots": (slots, 0)}
