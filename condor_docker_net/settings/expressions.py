"""Looks into a knob's ClassAd expression, for the mistakes that ClassAds would silently turn into `undefined`.

The library shows no syntax tree, so this works on the tokens of an expression as the library prints it.
"""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import classad2

_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|=\?=|\?:|[\w.]+|\S""")
_KEYWORDS = ("true", "false", "undefined", "error", "is", "isnt")
# What every job and every slot has.
_JOB: dict[str, object] = dict.fromkeys(("Owner", "User", "Cmd", "Iwd", "GlobalJobId"), "x")
_JOB |= dict.fromkeys(("ClusterId", "ProcId", "JobPrio", "QDate", "RequestCpus", "RequestMemory", "RequestDisk"), 1)
_JOB |= {"JobUniverse": 5}
_SLOT = {"Name": "x", "Machine": "x", "Cpus": 1, "Memory": 1}
_SOME_JOBS = (
    *("AcctGroup", "AcctGroupUser", "AccountingGroup", "JobBatchName", "NumShadowStarts", "NumJobStarts"),
    *("RequestGPUs", "RequestBandwidth", "RequestedVLAN", "InboundConnectivity", "OutboundConnectivity"),
    *("WantDocker", "DockerImage", "ContainerImage", "ContainerServiceNames", "InteractiveJob"),
    *("Project", "JobName", "Queue", "Account", "ParallelEnvironment", "ParallelTask", "Interactive"),
)
_OF_JOBS = {name.lower(): name for name in (*_JOB, *_SOME_JOBS)}
_KNOWN = _OF_JOBS | {name.lower(): name for name in _SLOT}

Span = range  # of tokens


def _level(tokens: list[str], span: Span) -> list[int]:
    """Return the positions of the tokens that no bracket encloses, the outermost brackets among them."""
    positions, depth = [], 0
    for position in span:
        depth -= tokens[position] in ")]}"
        positions += [position] * (not depth)
        depth += tokens[position] in "([{"
    return positions


def _outcomes(tokens: list[str], span: Span) -> Iterator[Span]:
    """Yield the parts of an expression that it can give as its value: the branches of its conditions."""
    level = _level(tokens, span)
    shape = [tokens[position].lower() for position in level]
    cuts = []
    if "?" in shape:
        first = shape.index("?")
        colon = next(n for n in range(first, len(shape)) if shape[: n + 1].count("?") == shape[: n + 1].count(":"))
        cuts = [level[first], level[colon], span.stop]
    elif shape[1:2] == ["?:"] and (len(shape) == 3 or shape[2:] == ["(", ")"]):
        cuts = [span.start - 1, level[1], span.stop]
    elif shape == ["(", ")"]:
        cuts = level
    elif shape == ["ifthenelse", "(", ")"]:
        cuts = [n for n in _level(tokens, range(level[1] + 1, level[2])) if tokens[n] == ","] + level[2:]
    for before, after in pairwise(cuts):
        yield from _outcomes(tokens, range(before + 1, after))
    if not cuts:
        yield span


def _references(tokens: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the scope, in lower case and perhaps empty, and the name of each attribute that is read."""
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if re.fullmatch(r"[A-Za-z_][\w.]*", token) and following != "(" and token.lower() not in _KEYWORDS:
            scope, _, name = token.rpartition(".")
            yield scope.lower(), name


def with_quotes(expression: str, is_value: Callable[[str], bool]) -> str:
    """Put quotes around each outcome that is one of the knob's own words, such as `none`."""
    matches = list(_TOKEN.finditer(expression))
    tokens = [match[0] for match in matches]
    for span in reversed(list(_outcomes(tokens, range(len(tokens))))):
        if len(span) == 1 and (word := tokens[span.start]).isalpha() and word not in _KEYWORDS and is_value(word):
            start, end = matches[span.start].span()
            expression = f'{expression[:start]}"{word}"{expression[end:]}'
    return expression


def constants(expression: str) -> list[str]:
    """Return the outcomes that read no attribute."""
    matches = list(_TOKEN.finditer(expression))
    tokens = [match[0] for match in matches]
    spans = (span for span in _outcomes(tokens, range(len(tokens))) if span)
    fixed = (span for span in spans if not any(_references(tokens[span.start : span.stop])))
    return [expression[matches[span[0]].start() : matches[span[-1]].end()] for span in fixed]


def reads_users_own(expression: str, job: Mapping[str, object]) -> bool:
    """Return whether an expression reads an attribute of the job that its owner may have got wrong."""
    names = (name for scope, name in _references(_TOKEN.findall(expression)) if scope != "my")
    given = {name.lower() for name in (*_JOB, "AcctGroup", "AccountingGroup")}
    return any(name in job and name.lower() not in given for name in names)


def meant(name: str, known: Mapping[str, str]) -> str | None:
    """Return the name of which this one is a misspelling. `known` has the names by their lower case."""
    typed = name.lower().replace("_", "")
    if name.lower() in known:
        return None
    swapped = [key for key in known if len(key) == len(typed) and sorted(key) == sorted(typed)]
    near = swapped or difflib.get_close_matches(typed, known, n=1, cutoff=0.87)
    return known[near[0]] if near else None


def misspellings(expression: str) -> Iterator[str]:
    for _, name in dict.fromkeys(_references(_TOKEN.findall(expression))):
        if right := meant(name, _KNOWN):
            yield f"it reads {name}; did you mean {right}?"


def doubts(expression: str) -> Iterator[str]:
    """Yield what is valid in an expression, but hardly what its writer meant."""
    references = list(dict.fromkeys(_references(_TOKEN.findall(expression))))
    yield from misspellings(expression)
    for scope, name in (reference for reference in references if not meant(reference[1], _KNOWN)):
        if scope not in ("", "my", "target"):
            yield f"{scope}.{name} is undefined; write TARGET. for the job and MY. for the slot, and text in quotes"
        elif scope == "my" and name.lower() in _OF_JOBS:
            yield f"MY.{name} is the slot's; write TARGET.{name} for the job's"
        elif not scope and name.lower() not in _KNOWN:
            yield f'it reads {name} as an attribute; write "{name}" for text, or TARGET.{name} or MY.{name}'
    if any(scope != "target" and name.lower() not in _KNOWN for scope, name in references):
        return  # it may be the slot's
    result = classad2.ExprTree(expression).eval(classad2.ClassAd(_SLOT), classad2.ClassAd(_JOB))
    lacking = [name for _, name in references if name.lower() not in map(str.lower, (*_JOB, *_SLOT))]
    without = f" without {lacking[0]}" if lacking else ""
    if result is classad2.Value.Error:
        yield f"it gives an error for a job{without}, which then cannot start"
    elif result is classad2.Value.Undefined and lacking and len(fixed := constants(expression)) > 1:
        tokens = _TOKEN.findall(expression)
        if "undefined" not in fixed and len(fixed) == len(list(_outcomes(tokens, range(len(tokens))))):
            yield f"none of its values applies to a job{without}; compare with =?= or =!="
