"""Deciding a run's network from the admin's knobs and the job's requests.

What keeps a job off this node is written as ClassAd text, so that the negotiator and the daemon judge alike.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import classad2

from ..errors import BadRequest, CannotServe
from ..values import Policy, Rule
from . import ads, knobs, spelling
from .conflicts import SERVES
from .knobs import Settings
from .per_job import PerJob

_MODE = "DockerNetMode"
_WANTS_VLAN = "isInteger(TARGET.RequestedVLAN) && TARGET.RequestedVLAN >= 1 && TARGET.RequestedVLAN <= 4094"
_WANTS_INBOUND = "TARGET.InboundConnectivity =?= true"
_WANTS_ISOLATION = "TARGET.OutboundConnectivity =?= false"
_REQUESTED_MODE = (
    f'TARGET.JobUniverse =?= 11 ? "host" : {_WANTS_INBOUND} || {_WANTS_VLAN} ? "bridge" : '
    f'{_WANTS_ISOLATION} ? "none" : "nat"'
)
_DENY_ALL = Rule(False, ("0.0.0.0/0", "::/0"))


def _mode(settings: Settings) -> str:
    return f"toLower(({settings.mode.expression}) ?: ({_REQUESTED_MODE}))"


def _refusals(settings: Settings, bridge_works: bool) -> dict[str, str]:
    """What this node does not offer, each with the condition under which a job needs it."""

    def mode_is(*modes: str) -> str:
        return f"member(MY.{_MODE}, {{{', '.join(map(classad2.quote, modes))}}})"

    vlan = f"int({settings.vlan.expression})"
    no_bridge = f"isUndefined({settings.bridge.expression})" if bridge_works else "true"
    no_ports = f'member(toLower({settings.inbound.expression}), {{"false", "no", "off", "0"}})'
    return {
        "a bridge": f"{mode_is('bridge')} && {no_bridge}",
        "InboundConnectivity": f"{_WANTS_INBOUND} && {mode_is('nat', 'none')}",
        "OutboundConnectivity": f"TARGET.OutboundConnectivity =?= true && {mode_is('none')}",
        "that RequestedVLAN": f"{_WANTS_VLAN} && ({mode_is('nat', 'none', 'host')} || {vlan} =!= TARGET.RequestedVLAN)",
        "published ports": f"size(TARGET.ContainerServiceNames) > 0 && ({no_ports} || {mode_is('none')})",
    }


def for_machine_ad(settings: Settings, bridge_works: bool) -> str:
    """For START. A malformed request passes, so that its job is held with a reason instead of waiting forever."""
    serves = " && ".join(f"({needs}) =!= true" for needs in _refusals(settings, bridge_works).values())
    # condor_submit takes RequestedVLAN for a request of the resource "edVLAN", and requires the slot to have it.
    return f"{_MODE} = {_mode(settings)}\n{SERVES} = {serves}\nedVLAN = TARGET.RequestedVLAN\n"


def decide(settings: Settings, slot: Any, ad: Any, bridge_works: bool = True) -> tuple[str, Policy]:
    """The mode, and the rest."""

    def knob(key: str) -> Any:
        policy: PerJob[Any] = getattr(settings, key)
        try:
            return policy.value(slot, ad)
        except ValueError as error:
            raise _bad(key, policy, str(error)) from None

    def networks(key: str, name: str) -> tuple[str, ...]:
        if name not in settings.class_networks:
            raise _bad(key, getattr(settings, key), knobs.undefined_class(name))
        return settings.class_networks[name]

    def resolved(rule: Rule) -> Rule:
        groups = (networks("egress", place) if place.isidentifier() else (place,) for place in rule.networks)
        return replace(rule, networks=tuple(network for group in groups for network in group))

    for name in ("InboundConnectivity", "OutboundConnectivity"):
        _request(slot, ad, name, (bool,), spelling.boolean)
    _request(slot, ad, "RequestedVLAN", (int,), spelling.vlan)
    requested = _request(slot, ad, "RequestBandwidth", (int, float), spelling.rate)
    mode = knob("mode") or str(ads.evaluate(_REQUESTED_MODE, slot, ad))
    knob("inbound")
    slot[_MODE] = mode
    for what, needs in _refusals(settings, bridge_works).items():
        if ads.evaluate(needs, slot, ad) is True:
            raise CannotServe(f"this node does not offer the job {what}")
    containers = bool(knob("containers"))
    if mode == "none":
        return mode, Policy(containers=containers)

    bandwidth = knob("bandwidth")
    isolated = ads.evaluate(_WANTS_ISOLATION, slot, ad) is True
    policy = Policy(
        bandwidth=(requested or knob("default_bandwidth") or 0) if bandwidth is None else bandwidth,
        quota=knob("quota") or 0,
        hold_at_quota=knob("quota_action") == "hold",
        egress=(_DENY_ALL,) if isolated else tuple(map(resolved, knob("egress") or ())),
        classes={name: networks("classes", name) for name in knob("classes") or ()},
        containers=containers,
    )
    if mode == "bridge":
        policy = replace(policy, bridge=knob("bridge"), vlan=knob("vlan"), pool=knob("bridge_addresses"))
    return mode, policy


def refuse_escape(mode: str, policy: Policy, ad: Any) -> None:
    """On another of Docker's networks a job would be beyond the policy's reach."""
    wanted = ads.evaluate("TARGET.DockerNetworkType", classad2.ClassAd(), ad)
    escaped = [f"{mode} mode"] if mode == "none" else policy.restrictions if mode != "host" else []
    if isinstance(wanted, str) and wanted.lower() not in ("", "nat", "none") and escaped:
        raise BadRequest(
            f"DockerNetworkType {wanted[:50]!r} would escape this job's {' and '.join(escaped)}; "
            "leave docker_network_type out"
        )


def _request(slot: Any, ad: Any, name: str, kinds: tuple[type, ...], parse: Callable[[str], Any]) -> Any:
    value = ads.evaluate(f"TARGET.{name}", slot, ad)
    if value is classad2.Value.Undefined:
        return None
    try:
        if type(value) not in kinds:
            raise ValueError("expected true or false" if bool in kinds else "expected a number")
        return parse(str(value))
    except ValueError as error:
        shown = classad2.quote(value) if isinstance(value, str) else value
        raise BadRequest(f"{name} = {str(shown)[:100]}: {error}; mend it with condor_qedit") from None


def _bad(key: str, policy: PerJob[Any], complaint: str) -> BadRequest:
    name = knobs.KNOBS[key].name
    return BadRequest(f"{name} = {policy.expression[:300]}: {complaint}; mend the job attribute that it reads")
