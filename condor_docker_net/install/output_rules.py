"""Warns of the site's output rules, which a job's forwarded packets never meet, and restates them as egress rules.

We cannot apply them ourselves: they may match owners, cgroups or interfaces, and have side effects.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ..network import output_chains
from ..network.output_chains import ALL_PORTS, ALLOW, ANYTHING, DENY, GOTO, JUMP, RETURN, BaseChain, Match, SiteRule
from ..settings import knobs, parsers
from ..settings.config import Config

_KNOB = knobs.KNOBS["egress"].name
_MAX_DECISIONS = 300  # comparing them takes quadratic time, or worse
_MAX_NAMED = 10
_MAX_NAME = 200
_MAX_LINE = 4000


@dataclass(frozen=True)
class _Decision:
    """An entry of a list without jumps, in which the first that matches decides."""

    match: Match
    allow: bool
    source: str = ""  # the rule with the verdict
    doubts: tuple[str, ...] = ()  # the rules on the way to it that cannot be translated


_PASS = _Decision(ANYTHING, allow=True)


class _TooMany(Exception):
    pass


def warnings(config: Config) -> list[str]:
    """Return the lines of the warning for this node, or none. Needs root."""
    if config.site.get(_KNOB, "").strip() or knobs.read(config.site)[0].mode.constant in ("host", "none"):
        return []
    chains, complaints = output_chains.read()
    unread = [f"cannot check the site's rules for outgoing traffic: {text[:_MAX_NAME]}" for text in complaints]
    return [*unread, *explain(chains)]


def explain(chains: list[BaseChain]) -> Iterator[str]:
    """Yield the rules that restrict outgoing traffic, those that cannot be translated, and the knob's line."""
    try:
        decisions = _decide(chains)
    except _TooMany:
        decisions = None
    if decisions is None:
        denials = [rule.name for chain in chains for rule in _reachable(chain) if rule.action == DENY]
    else:
        denials = [each.source for each in decisions if not each.allow]
    if not denials:
        return
    yield "the site's firewall restricts outgoing traffic, but its output rules do not bind jobs with their own network"
    yield from _named("restricts", denials)
    by_weight = sorted(decisions or (), key=lambda each: each.allow)
    yield from _named("cannot be translated", doubts := [name for each in by_weight for name in each.doubts])
    certain = _simplified([each for each in decisions or () if not each.doubts])
    if line := _line(certain):
        caveat = ", which leaves out what cannot be translated," if doubts else ""
        yield f"put this line{caveat} into the node's configuration, and reconfigure:"
        yield f"{_KNOB} = {line}"
    else:
        cause = "no restriction can be translated" if decisions and not certain else "these are too many to translate"
        yield f"{cause}; write {_KNOB} yourself, or set it to `allow any` if jobs need no rules"


def _named(label: str, names: Iterable[str]) -> Iterator[str]:
    distinct = list(dict.fromkeys(" ".join(name.split()) for name in names))
    for name in distinct[:_MAX_NAMED]:
        yield f"{label}: {name[:_MAX_NAME]}{'...' * (len(name) > _MAX_NAME)}"
    if len(distinct) > _MAX_NAMED:
        yield f"{label}: {len(distinct) - _MAX_NAMED} more"


def _reachable(base: BaseChain) -> Iterator[SiteRule]:
    names = [base.name]
    for name in names:
        for rule in base.table.get(name, ()):
            yield rule
            if rule.action in (JUMP, GOTO) and rule.target not in names:
                names.append(rule.target)
    yield base.policy


def _decide(chains: list[BaseChain]) -> list[_Decision]:
    """Return one list for all chains: what one of them allows goes on to the next."""
    later: list[_Decision] = []
    for base in reversed(chains):
        if not any(rule.action == DENY for rule in _reachable(base)):
            continue
        policy = [_Decision(ANYTHING, base.policy.action == ALLOW, base.policy.name)]
        own = _narrowed(_flattened(base, base.name, policy) + policy, base.scope)
        both: list[_Decision] = []
        for each in _simplified(own):
            both = _bounded(both + (_narrowed(later, each.match, each.doubts) if each.allow else []) + [each])
        later = _simplified(_bounded(both + later))
    return later


def _flattened(base: BaseChain, chain: str, after: list[_Decision]) -> list[_Decision]:
    """Return the decisions of a chain and those it jumps to. `after` decides for the packets that return from it."""
    found: list[_Decision] = []
    for rule in reversed(base.table.get(chain, [])):
        if rule.action == JUMP:
            outcome = _flattened(base, rule.target, found + after)
        elif rule.action == GOTO:
            outcome = _flattened(base, rule.target, after) + after
        elif rule.action == RETURN:
            outcome = after
        else:
            outcome = [_Decision(ANYTHING, rule.action == ALLOW, rule.name)]
        found = _bounded(_narrowed(outcome, rule.match, (rule.name,) if rule.match.unknown else ()) + found)
    return found


def _narrowed(decisions: list[_Decision], match: Match, doubts: tuple[str, ...] = ()) -> list[_Decision]:
    narrowed = (replace(each, match=each.match & match, doubts=doubts + each.doubts) for each in decisions)
    return [each for each in narrowed if each.match]


def _bounded(decisions: list[_Decision]) -> list[_Decision]:
    if len(decisions) > _MAX_DECISIONS:
        raise _TooMany
    return decisions


def _simplified(decisions: list[_Decision]) -> list[_Decision]:
    """Leave out the decisions that no packet reaches, and those that change no packet's fate."""
    earlier: list[_Decision] = []
    for each in decisions:
        if not _is_decided(each.match, earlier):
            earlier.append(each)
    needed: list[_Decision] = []
    while earlier:
        each = earlier.pop()
        for later in (*needed, _PASS):
            if later.allow == each.allow and later.match.covers(each.match):
                break
            if later.allow != each.allow and (both := later.match & each.match) and not _is_decided(both, earlier):
                needed.insert(0, each)
                break
    return needed


def _is_decided(match: Match, earlier: list[_Decision]) -> bool:
    return any(each.match.covers(match) for each in earlier)


def _line(decisions: list[_Decision]) -> str:
    """Return the knob's value, or nothing if it would be too long."""
    rules: list[_Decision] = []
    for each in decisions:
        _join(rules, each)
    line = "; ".join(map(_text, rules))
    try:
        parsers.rules(line)
    except ValueError:
        return ""
    return line if len(line) <= _MAX_LINE else ""


def _join(rules: list[_Decision], new: _Decision) -> None:
    """Append a rule, or add its networks to a like one if no rule between them would be overtaken."""
    for number, old in reversed(list(enumerate(rules))):
        if old.allow != new.allow and old.match & new.match:
            break
        if old.allow == new.allow and replace(old.match, networks=new.match.networks) == new.match:
            rules[number] = replace(old, match=replace(old.match, networks=old.match.networks + new.match.networks))
            return
    rules.append(new)


def _text(rule: _Decision) -> str:
    match = rule.match
    is_any = set(ANYTHING.networks) <= set(match.networks)
    words = [ALLOW if rule.allow else DENY, "any" if is_any else ", ".join(map(str, match.networks))]
    words += sorted(match.protocols)
    if match.ports != ALL_PORTS:
        words += ["port", ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in match.ports)]
    return " ".join(words)
