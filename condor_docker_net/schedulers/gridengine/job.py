"""Describes a run from the shepherd's `config` file, and from the requests that only qmaster knows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from xml.etree import ElementTree

from ...attributes import Value
from ...errors import BadRequest, Error
from ...kernel.system import run_program
from ...settings import ads, parsers
from ...values import VANILLA_UNIVERSE, Job
from .hooks.site import Site

_PARALLEL_UNIVERSE = 11  # to the policy, a job that needs the node's network
_QSTAT_SECONDS = 10
_NUMERIC, _BOOLEAN = ("1", "3", "4", "8"), "5"  # of CE_valtype: INT, TIME, MEMORY and DOUBLE; BOOL
_LEAST_BITS = 100_000  # a second


@dataclass(frozen=True)
class Request:
    text: str  # as the user typed it
    value: float | str | bool


class Task:
    """What one shepherd runs: a job, a task of an array job, or a task of a parallel job."""

    def __init__(self, config: bytes, parallel_task: str, *, is_remote: bool = False) -> None:
        self._config: dict[str, set[str]] = {}
        for key, value in re.findall(r"^[ =]*([^ =\n]+)[ =](.*)", config.decode(errors="replace"), re.MULTILINE):
            self._config.setdefault(key, set()).add(value)
        try:
            self.number, self.array_task = int(self["job_id"]), int(self["ja_task_id"])
        except ValueError:
            raise Error("the shepherd's config file names no job") from None
        self.parallel_task = parallel_task[: ads.MAX_TEXT]
        self.slots = max(self.integer("host_slots"), 1)
        self.spans_hosts = is_remote or self.integer("pe_slots") > self.slots  # a remote host knows only its own slots

    def __getitem__(self, key: str) -> str:
        """execd copies the job's arguments and paths into the file as they are, so they can add lines to it."""
        value, *others = self._config.get(key, {""})
        if others:
            raise BadRequest(
                f"an argument or a path of the job has a line that begins with {key}; use a script instead"
            )
        return value[: ads.MAX_TEXT]

    def integer(self, key: str) -> int:
        return int(self[key]) if self[key].isdecimal() else 0

    def name_of(self, key: str) -> str:
        return "" if self[key].lower() == "none" else self[key]

    @property
    def is_interactive(self) -> bool:
        return self["script_file"] in ("QRSH", "QRLOGIN", "QLOGIN", "INTERACTIVE") and not self.parallel_task

    def job(self, cell: str, run_number: int) -> Job:
        """A rerun has a new submission time, and so an id of its own on whichever node it runs."""
        origin = "/".join(filter(None, (cell, self.parallel_task)))
        return Job(
            global_id=f"{origin}#{self.number}.{self.array_task}#{self.integer('submission_time')}",
            cluster=self.number,
            proc=self.array_task,
            run_number=run_number,
            owner=self["job_owner"],
            accounting_group=self.name_of("acct_project"),
            name=self["job_name"],
            universe=_PARALLEL_UNIVERSE if self.spans_hosts else VANILLA_UNIVERSE,
            slot=f"{self['queue']}@{self['host']}",
            cpus=self.slots,
        )

    def limit(self, key: str) -> float | None:
        """Return a limit for all of the job's slots on this host, in bytes or seconds."""
        value = quantity(self[key])
        return value and value * (1 if self.integer(f"{key}_is_consumable_job") else self.slots)

    def attributes(self, job: Job, requests: Mapping[str, Request]) -> dict[str, Value]:
        """Return the job's ad, for by-job knobs and the admin's hooks. HTCondor's names are there too."""
        values: dict[str, Value] = {
            "GlobalJobId": job.global_id,
            "ClusterId": job.cluster,
            "ProcId": job.proc,
            "Owner": job.owner,
            **dict.fromkeys(("Project", "AcctGroup"), job.accounting_group or None),
            **dict.fromkeys(("JobName", "JobBatchName"), job.name),
            "Queue": self["queue"],
            "Account": self["account"],
            "ParallelEnvironment": self.name_of("pe") or None,
            "ParallelTask": self.parallel_task or None,
            "Interactive": self.is_interactive,
            "JobUniverse": job.universe,
            "RequestCpus": job.cpus,
        }
        return values | {f"Request_{name}": each.value for name, each in requests.items() if ads.is_name(name)}


def quantity(text: str) -> float | None:
    """Parse a size or a time of sge_types(5). INFINITY, and all else that is no number, is None."""
    if size := re.fullmatch(r"(\d+\.?\d*)([kKmMgGtT]?)", text):
        number, letter = size.groups()
        return float(number) * int((1024 if letter.isupper() else 1000) ** " kmgt".index(letter.lower() or " "))
    if time := re.fullmatch(r"(?:(\d*):)?(\d*):(\d*):(\d*)", text):
        return sum(int(part or 0) * unit for part, unit in zip(time.groups(), (86400, 3600, 60, 1), strict=True))
    return None


def ask_for_requests(site: Site, number: int) -> dict[str, Request]:
    """Return a job's hard requests. This needs an admin or submit host."""
    variables = map("=".join, site.environment.items())
    return parse_requests(run_program("env", *variables, "qstat", "-xml", "-j", str(number), timeout=_QSTAT_SECONDS))


def parse_requests(text: str) -> dict[str, Request]:
    """Only their list is parsed: qstat passes on the job's environment even where that is not valid in XML."""
    if "<JB_job_number>" not in text:
        raise Error(f"qstat does not know the job: {' '.join(text.split())[:200]}")
    found = re.search(r"<JB_hard_resource_list>.*?</JB_hard_resource_list>", text, re.DOTALL)
    try:
        entries = ElementTree.fromstring("".join(filter(str.isprintable, found[0]))) if found else ()
    except ElementTree.ParseError as error:
        raise Error(f"cannot read the answer of qstat: {error}") from None
    requests = {}
    for entry in entries:
        kind, typed = entry.findtext("CE_valtype"), entry.findtext("CE_stringval", "")[: ads.MAX_TEXT]
        number = min(float(entry.findtext("CE_doubleval") or 0), 1e300)
        value = number if kind in _NUMERIC else bool(number) if kind == _BOOLEAN else typed
        requests[entry.findtext("CE_name", "")] = Request(typed, value)
    return requests


def megabits(request: Request) -> float:
    """Return what `-l bandwidth` asks for. 100M and 100 are both 100 Mb/s, as in our knobs."""
    is_bits = not request.text[-1:].isalpha() and isinstance(request.value, float) and request.value >= _LEAST_BITS
    try:
        return parsers.rate(request.text + "b/s" * is_bits)
    except ValueError as error:
        raise BadRequest(f"bandwidth={request.text[:50]}: {error}; mend it with qalter -l") from None
