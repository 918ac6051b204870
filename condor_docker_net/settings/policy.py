"""Decides a run's network from the admin's knobs and the job's requests.

The conditions that keep a job off this node are ClassAd expressions, so that the negotiator and the daemon agree.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import classad2

from ..errors import BadPolicy, BadRequest, CannotServe, Error, Hold
from ..values import DENY_ALL, OUTSIDE, Policy, Rule
from . import ads, expressions, knobs, parsers
from .knobs import Settings
from .per_job import PerJob

SERVES = "DockerNetServes"
FALLBACK = "fallback"
_MODE = "DockerNetMode"
_WANTS_VLAN = "isInteger(TARGET.RequestedVLAN) && TARGET.RequestedVLAN >= 1 && TARGET.RequestedVLAN <= 4094"
_WANTS_INBOUND = "TARGET.InboundConnectivity =?= true"
_WANTS_ISOLATION = "TARGET.OutboundConnectivity =?= false"
_IN_DOCKER = "TARGET.WantDocker =?= true || (TARGET.WantDockerImage =?= true && MY.HasDocker =?= true)"
_REQUESTS = ("InboundConnectivity", "OutboundConnectivity", "RequestedVLAN", "RequestBandwidth", "WantDockerNet")
_LIKE_A_REQUEST = re.compile(r"(?i)b[ou]+nd|conn?ec?t|vlan|band|width|docker_?net")
_INTERFACE = "a network interface of its own"


@dataclass(frozen=True)
class Abilities:
    """The network features that work on this node."""

    bridge: bool = True
    namespaces: bool = True  # for the jobs that go through the wrapper
    docker_namespaces: bool = True
    docker: bool = True  # false if DOCKER is another program, which cannot use our network driver

    @property
    def no_namespace(self) -> str:
        """The ClassAd condition under which a job cannot have a namespace."""
        return "false" if self.namespaces else f"!({_IN_DOCKER})" if self.docker_namespaces else "true"


ALL_WORKS = Abilities()


def _or(value: str, default: str) -> str:
    """Return `value ?: default` without that operator, which HTCondor 23's negotiator gets wrong for a constant."""
    return f"(isUndefined({value}) ? ({default}) : ({value}))"


def _mode(settings: Settings) -> str:
    """Return the expression for a job's mode. A Docker job gets nat for node, as it has on a node without us."""
    inbound = f'isUndefined({settings.bridge.expression}) ? "node" : "bridge"'
    default = _or(settings.default_mode.expression, '"nat"')
    requested = (
        f'TARGET.JobUniverse =?= 11 ? "host" : {_WANTS_VLAN} ? "bridge" : {_WANTS_INBOUND} ? ({inbound}) : '
        f'{_WANTS_ISOLATION} ? "none" : {_IN_DOCKER} ? "nat" : {default}'
    )
    mode = f"toLower({_or(settings.mode.expression, requested)})"
    return f'({_IN_DOCKER}) && {mode} =?= "node" ? "nat" : {mode}'


def has_node_limit(settings: Settings) -> bool:
    return any(limit != 0 for limit in (settings.node_limit, *settings.class_node_limits.values()))


def _other_limits(settings: Settings) -> list[PerJob[Any]]:
    """Return the knobs, besides the job's own rate, that work only on an interface."""
    optional: list[PerJob[Any]] = [settings.owner_limit, settings.group_limit]
    optional += (*settings.class_bandwidths.values(), *settings.class_quotas.values())
    return [settings.quota, settings.egress, *(knob for knob in optional if knob.expression != "undefined")]


def _needs_interface(settings: Settings) -> str:
    def is_set(expression: str) -> str:
        nothing = ", ".join(map(classad2.quote, ("", "0", *parsers.NOTHING)))
        return f"(isString({expression}) ? !member({expression}, {{{nothing}}}) : {_or(expression, '0')} != 0)"

    def value(knob: PerJob[Any]) -> str:
        return knob.expression if knob.constant is None else str(int(bool(knob.constant)))

    requested = f"TARGET.RequestBandwidth > 0 =?= true ? 1 : ({value(settings.default_bandwidth)})"
    limits = (_or(value(settings.bandwidth), requested), *map(value, _other_limits(settings)))
    limits += ("1",) * has_node_limit(settings)
    needs = " || ".join([f'!member(MY.{_MODE}, {{"nat", "node"}})', _WANTS_ISOLATION, *map(is_set, limits)])
    return f'MY.{_MODE} != "host" && ({needs})'


def _refusals(settings: Settings, node: Abilities) -> dict[str, str]:
    """Map each thing that this node may refuse a job to the ClassAd condition under which it does."""

    def mode_is(*modes: str) -> str:
        return f"member(MY.{_MODE}, {{{', '.join(map(classad2.quote, modes))}}})"

    vlan = f"int({settings.vlan.expression})"
    no_bridge = f"isUndefined({settings.bridge.expression})" if node.bridge else "true"
    no_ports = f'member(toLower({settings.inbound.expression}), {{"false", "no", "off", "0"}})'
    unbridged = "nat", "node", "none", "host"
    lacking = {} if node.namespaces else {_INTERFACE: f"{node.no_namespace} && {_needs_interface(settings)}"}
    lacking |= {} if node.docker else {"Docker": _IN_DOCKER}
    return lacking | {
        "a bridge": f"{mode_is('bridge')} && {no_bridge}",
        "InboundConnectivity": f"{_WANTS_INBOUND} && ({mode_is('nat', 'none')} || ({mode_is('node')} && {no_ports}))",
        "OutboundConnectivity": f"TARGET.OutboundConnectivity =?= true && {mode_is('none')}",
        "that RequestedVLAN": f"{_WANTS_VLAN} && ({mode_is(*unbridged)} || {vlan} =!= TARGET.RequestedVLAN)",
        "published ports": f"size(TARGET.ContainerServiceNames) > 0 && ({no_ports} || {mode_is('none')})",
    }


def serves_no_job(settings: Settings, has_namespaces: bool, why_not: str) -> str | None:
    """Return a problem if the admin's policy needs an interface for every job and none can be made, else None."""
    deciding: list[PerJob[Any]] = [settings.mode, settings.bandwidth, settings.default_bandwidth]
    deciding += _other_limits(settings)
    if has_namespaces or any(knob.constant is None and knob.expression != "undefined" for knob in deciding):
        return None
    slot = classad2.ClassAd({_MODE: settings.mode.constant or "nat"})
    if ads.evaluate(_needs_interface(settings), slot, classad2.ClassAd()) is not True:
        return None
    return f"the network policy needs an interface for every job, and none can be made: {why_not}"


def for_machine_ad(settings: Settings, node: Abilities) -> str:
    """Return the attributes that START uses. A malformed request matches, so that its job is held with a reason."""
    serves = " && ".join(f"({needs}) =!= true" for needs in _refusals(settings, node).values())
    # condor_submit takes RequestedVLAN for a request of the resource "edVLAN", and requires the slot to have it.
    return f"{_MODE} = {_mode(settings)}\n{SERVES} = {serves}\nedVLAN = TARGET.RequestedVLAN\n"


def decide(settings: Settings, slot: Any, ad: Any, node: Abilities = ALL_WORKS) -> tuple[str, Policy]:
    """Return a run's mode and policy. The mode is FALLBACK if `nat` or `node` can have no namespace."""
    if not settings.unenforced:
        return _decide(settings, slot, ad, node)
    refusal = ""
    try:
        mode, strict = _decide(settings.unenforced, slot, ad, node)
        refuse_escape(mode, strict, ad)
    except Error as error:
        verb = "held the job" if isinstance(error, BadRequest) else "kept the job away"
        mode, strict, refusal = "", Policy(), f"{verb}: {error}"
    if mode == "none":
        strict = replace(strict, egress=(replace(DENY_ALL, text="none mode"),))
    mode, lenient = _decide(settings, slot, ad, node)
    return mode, replace(lenient, unenforced=strict, refusal=refusal)


def _decide(settings: Settings, slot: Any, ad: Any, node: Abilities) -> tuple[str, Policy]:
    def knob(key: str) -> Any:
        return value(key, getattr(settings, key))

    def value(key: str, policy: PerJob[Any]) -> Any:
        try:
            return policy.value(slot, ad)
        except ValueError as error:
            raise _bad(key, policy, ad, str(error)) from None

    def by_class(key: str, policies: Mapping[str, PerJob[Any]]) -> dict[str, Any]:
        return {name: limit for name, policy in policies.items() if (limit := value(f"{key}_{name}", policy))}

    def networks(key: str, name: str) -> tuple[str, ...]:
        if name not in settings.class_networks and name != OUTSIDE:
            raise _bad(key, getattr(settings, key), ad, knobs.undefined_class(name))
        return settings.class_networks.get(name, (OUTSIDE,))

    def resolved(rule: Rule) -> Rule:
        groups = (networks("egress", place) if place.isidentifier() else (place,) for place in rule.networks)
        return replace(rule, networks=tuple(network for group in groups for network in group))

    for name in ("InboundConnectivity", "OutboundConnectivity"):
        _request(slot, ad, name, (bool,), parsers.boolean)
    _request(slot, ad, "RequestedVLAN", (int,), parsers.vlan, Hold.MALFORMED_VLAN)
    requested = _request(slot, ad, "RequestBandwidth", (int, float), parsers.rate, Hold.MALFORMED_BANDWIDTH) or 0
    _, _, inbound = map(knob, ("mode", "default_mode", "inbound"))  # which names a knob that gives nonsense
    slot[_MODE] = mode = parsers.one_of(*knobs.MODES)(str(ads.evaluate(_mode(settings), slot, ad)))
    for what, needs in _refusals(settings, node).items():
        if ads.evaluate(needs, slot, ad) is True:
            raise CannotServe(f"this node does not offer the job {what}")
    containers, init = bool(knob("containers")), knob("container_init") is not False
    polices = settings.staging == "police"
    if mode == "none":
        return mode, Policy(containers=containers, container_init=init, polices_staging=polices)

    bandwidth, may_borrow, listed = knob("bandwidth"), bool(knob("borrow")), knob("classes") or ()
    if bandwidth is None:
        bandwidth = (0 if may_borrow else requested) if requested else knob("default_bandwidth") or 0
    if listed == (OUTSIDE,):  # which means something only beside other classes
        listed = tuple(settings.class_networks)[: parsers.MAX_CLASSES]
    isolated = ads.evaluate(_WANTS_ISOLATION, slot, ad) is True
    policy = Policy(
        bandwidth=bandwidth,
        quota=knob("quota") or 0,
        hold_at_quota=knob("quota_action") == "hold",
        egress=(DENY_ALL,) if isolated else tuple(map(resolved, knob("egress") or ())),
        classes={name: networks("classes", name) for name in listed if name != OUTSIDE},
        containers=containers,
        container_init=init,
        inbound=inbound is not False,
        requested=requested,
        may_borrow=may_borrow,
        owner_limit=knob("owner_limit") or 0,
        group_limit=knob("group_limit") or 0,
        under_node_limit=has_node_limit(settings),
        class_rates=by_class("bandwidth", settings.class_bandwidths),
        class_quotas=by_class("quota", settings.class_quotas),
        polices_staging=polices,
    )
    named = [*policy.class_rates, *policy.class_quotas, *settings.class_node_limits, *knobs.class_names(policy.egress)]
    policy = with_places(policy, settings, named)
    if mode == "bridge":
        policy = replace(policy, bridge=knob("bridge"), vlan=knob("vlan"), pool=knob("bridge_addresses"))
    if mode in ("nat", "node") and ads.evaluate(node.no_namespace, slot, ad) is True:
        return FALLBACK, policy
    return mode, policy


def with_places(policy: Policy, settings: Settings, named: Iterable[str]) -> Policy:
    """Return the policy with the classes that it needs for limits on those named.

    They are the classes that the job counts, or if it counts none all that the node has. `outside` is the rest.
    """
    known = {name: networks for name, networks in settings.class_networks.items() if name != OUTSIDE}
    if not (wanted := [name for name in named if name in known or name == OUTSIDE]):
        return policy
    places = policy.places or dict(policy.classes or known)
    return replace(policy, places=places | {name: known[name] for name in wanted if name in known.keys() - places})


def misspelt_requests(ad: Any) -> Iterator[str]:
    """Yield a gap for each attribute of a job that is nearly one of our requests, and so does nothing."""
    known = {name.lower(): name for name in _REQUESTS}
    for name in filter(_LIKE_A_REQUEST.search, filter(ads.is_name, ad.keys())):
        if right := expressions.meant(name, known):
            yield f"the job's attribute {name} has no effect; did you mean {right}?"


def refuse_escape(mode: str, policy: Policy, ad: Any) -> None:
    """Raise BadRequest if the job asks for another Docker network, where its restrictions would not apply."""
    wanted = ads.evaluate("TARGET.DockerNetworkType", classad2.ClassAd(), ad)
    escaped = [f"{mode} mode"] if mode == "none" else policy.restrictions if mode != "host" else []
    if isinstance(wanted, str) and wanted.lower() not in ("", "nat", "none") and escaped:
        raise BadRequest(
            f"DockerNetworkType {wanted[:50]!r} would escape this job's {' and '.join(escaped)}; "
            "leave docker_network_type out",
            Hold.ESCAPES_POLICY,
        )


def _request(
    slot: Any,
    ad: Any,
    name: str,
    kinds: tuple[type, ...],
    parse: Callable[[str], Any],
    code: Hold = Hold.MALFORMED_REQUEST,
) -> Any:
    value = ads.evaluate(f"TARGET.{name}", slot, ad)
    if value is classad2.Value.Undefined:
        # A word such as `no` is an attribute to ClassAds, and the request would silently be none.
        value = ad.lookup(name) if name in ad else ""
        if not re.fullmatch(r"(?i)(?!undefined$)\w+", str(value)):
            return None
    try:
        if type(value) not in kinds:
            raise ValueError("expected true or false" if bool in kinds else "expected a number")
        return parse(str(value))
    except ValueError as error:
        shown = classad2.quote(value) if isinstance(value, str) else value
        raise BadRequest(f"{name} = {str(shown)[:100]}: {error}; mend it with condor_qedit", code) from None


def _bad(key: str, policy: PerJob[Any], ad: Any, complaint: str) -> Error:
    text = f"{knobs.PREFIX}{key.upper()} = {policy.expression[:300]}: {complaint}"
    if expressions.reads_users_own(policy.expression, ad):
        return BadRequest(f"{text}; mend the job attribute that it reads")
    return BadPolicy(f"{text}; the admin must mend it")
