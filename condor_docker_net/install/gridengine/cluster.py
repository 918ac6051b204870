"""Our entries in the cluster's configuration: what they should be, and the `qconf` calls that make and remove them.

A host's own value replaces the cluster's, so ours holds a copy of that. `Saved` tells such copies from the site's own
values for the host, which must come back at a removal.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial

from ... import paths
from ...errors import Error, explained
from ...kernel.system import read_or_empty, replace_file
from ...schedulers.gridengine.hooks import site
from .. import node_drain
from . import qconf
from .qconf import NONE, items

SAVED = paths.SCHEDULER.with_name("gridengine-site.json")
_THRESHOLD = f"{site.DOWN}=1"
_DOWN = f"{site.DOWN} INT >= NO NO 0 0"
_BANDWIDTH = "net_bw MEMORY <= YES YES 0 0"  # the shortcut tells ours from a site's own complex of that name

Change = tuple[str, Callable[[], object]]  # what it does, and the function that does it


@dataclass
class Saved:
    shepherd_cmd: str | None = None  # the host's own
    copies: dict[str, list[str]] = field(default_factory=dict)  # by `load_sensor` or queue: the items that we copied
    sources: dict[str, str] = field(default_factory=dict)  # by queue: its load_thresholds when we did
    bandwidth: str | None = None  # the capacity that we gave the host

    @classmethod
    def load(cls) -> "Saved":
        with explained(f"cannot read {SAVED}", also=ValueError):
            return cls(**json.loads(read_or_empty(str(SAVED)) or "{}"))

    def save(self) -> None:
        SAVED.parent.mkdir(parents=True, exist_ok=True)
        replace_file(SAVED, json.dumps(asdict(self), indent=1).encode(), 0o644, durably=True)


class Cluster:
    """The configuration as it is now, as far as it concerns one execution host."""

    def __init__(self, host: str) -> None:
        self.host, self.saved = host, Saved.load()
        self.shared, self.own = qconf.show("-sconf"), qconf.show("-sconf", host)
        self._complexes = {name: " ".join(text.split()) for name, text in qconf.show("-sc").items()}
        self._capacities = dict(item.partition("=")[::2] for item in items(qconf.show("-se", host)["complex_values"]))

    def _sites_shepherd_cmd(self) -> str | None:
        """Return the site's own value for this host, if it has one."""
        own = self.own.get("shepherd_cmd")
        return self.saved.shepherd_cmd if own == site.WRAPPER else own

    @property
    def shepherd_cmd(self) -> str | None:
        """What execd would run in the shepherd's place without us."""
        command = self._sites_shepherd_cmd() or self.shared.get("shepherd_cmd", NONE)
        return None if command.upper() == NONE or command == site.WRAPPER else command

    def _sites_sensors(self) -> list[str] | None:
        others = [sensor for sensor in items(self.own.get("load_sensor")) if sensor != site.SENSOR]
        return None if "load_sensor" not in self.own or others == self.saved.copies.get("load_sensor") else others

    def _queues(self) -> Iterator[tuple[str, list[str], str, bool]]:
        """Yield each queue of this host, its thresholds here, those for all hosts, and whether the host has its own."""
        for queue in qconf.names("-sql"):
            try:
                here = qconf.show("-sq", f"{queue}@{self.host}")["load_thresholds"]
            except Error as error:
                if "matches the phrase" not in str(error):
                    raise
                continue
            whole = qconf.show("-sq", queue)["load_thresholds"]
            yield queue, items(here), re.sub(r",\s*\[[^@].*?]", "", whole), f"[{self.host}=" in whole

    def _set_thresholds(self, queue: str, thresholds: list[str] | None) -> None:
        if thresholds is None:
            qconf.run("-purge", "queue", "load_thresholds", f"{queue}@{self.host}")
        else:
            qconf.run("-rattr", "queue", "load_thresholds", ",".join(thresholds) or NONE, f"{queue}@{self.host}")

    def to_install(self, megabits: str) -> Iterator[Change]:
        """Yield what is still to be done. Each change saves what it displaces first."""
        if missing := {n: d for n, d in ((site.DOWN, _DOWN), ("bandwidth", _BANDWIDTH)) if n not in self._complexes}:
            yield f"add the complexes {', '.join(missing)}", partial(self._change_complexes, missing)
        yield from self.to_offer(megabits)
        sensors = self._sites_sensors()
        copied = items(self.shared.get("load_sensor")) if sensors is None else None
        hooks = {"shepherd_cmd": site.WRAPPER, "load_sensor": ",".join([*(sensors or copied or ()), site.SENSOR])}
        if self.own | hooks != self.own:
            settings = " and ".join(map(" ".join, hooks.items()))
            yield f"set {settings} for {self.host}", partial(self._hook_in, hooks, copied)
        for queue, here, source, has_own in self._queues():
            others = [threshold for threshold in here if threshold != _THRESHOLD]
            is_copy = has_own and others == self.saved.copies.get(queue)
            if _THRESHOLD not in here or (is_copy and source != self.saved.sources.get(queue)):
                add = partial(self._add_threshold, queue, source, others if has_own and not is_copy else None, is_copy)
                yield f"add {_THRESHOLD} to the load_thresholds of {queue}@{self.host}", add

    def to_offer(self, megabits: str) -> Iterator[Change]:
        capacity, present = f"{megabits}M", self._capacities.get("bandwidth")
        is_ours = self._complexes.get("bandwidth", _BANDWIDTH) == _BANDWIDTH and present in (None, self.saved.bandwidth)
        if is_ours and present != capacity:
            yield f"offer bandwidth={capacity} on {self.host}", partial(self._offer, capacity)

    def _change_complexes(self, changes: dict[str, str]) -> None:
        """An empty definition deletes a complex."""
        qconf.store("-Mc", "complexes", {name: text for name, text in (qconf.show("-sc") | changes).items() if text})

    def _offer(self, capacity: str) -> None:
        self.saved.bandwidth = capacity
        self.saved.save()
        qconf.run("-mattr", "exechost", "complex_values", f"bandwidth={capacity}", self.host)

    def _hook_in(self, hooks: dict[str, str], copied: list[str] | None) -> None:
        self.saved.shepherd_cmd = self._sites_shepherd_cmd()
        self._note_copy("load_sensor", copied)
        qconf.store("-Mconf" if self.host in qconf.names("-sconfl") else "-Aconf", self.host, self.own | hooks)

    def _note_copy(self, name: str, copied: list[str] | None) -> None:
        self.saved.copies.pop(name, None)
        self.saved.copies |= {} if copied is None else {name: copied}
        self.saved.save()

    def _add_threshold(self, queue: str, source: str, sites: list[str] | None, has_old_copy: bool) -> None:
        if has_old_copy:
            self._set_thresholds(queue, None)
        here = items(qconf.show("-sq", f"{queue}@{self.host}")["load_thresholds"])
        others = [threshold for threshold in here if threshold != _THRESHOLD]
        self.saved.sources[queue] = source
        self._note_copy(queue, others if sites is None else None)
        self._set_thresholds(queue, [*others, _THRESHOLD])

    def to_unhook(self) -> Iterator[Change]:
        """Yield the changes after which new jobs start as on stock. A threshold without its sensor would close us."""
        for queue, here, _, has_own in self._queues():
            if has_own and _THRESHOLD in here:
                others = [threshold for threshold in here if threshold != _THRESHOLD]
                restore = partial(
                    self._set_thresholds, queue, None if others == self.saved.copies.get(queue) else others
                )
                yield f"take {_THRESHOLD} out of the load_thresholds of {queue}@{self.host}", restore
        sensors = self._sites_sensors()
        sites = {"shepherd_cmd": self._sites_shepherd_cmd(), "load_sensor": sensors and ",".join(sensors)}
        restored = {key: value or NONE for key, value in (self.own | sites).items() if value is not None}
        if restored != self.own:
            undo = partial(qconf.store, "-Mconf", self.host, restored)
            yield (
                f"restore the configuration of {self.host}",
                undo if restored else partial(qconf.run, "-dconf", self.host),
            )

    def to_clear(self) -> Iterator[Change]:
        """Yield the last changes of a removal. The last host to leave takes the complexes along."""
        if self.saved.bandwidth and self._capacities.get("bandwidth") == self.saved.bandwidth:
            withdraw = partial(qconf.run, "-dattr", "exechost", "complex_values", "bandwidth", self.host)
            yield f"stop offering bandwidth on {self.host}", withdraw
        queues = (qconf.show("-sq", queue)["load_thresholds"] for queue in qconf.names("-sql"))
        if not any(site.DOWN in thresholds for thresholds in queues):
            for name in (
                n for n, ours in ((site.DOWN, _DOWN), ("bandwidth", _BANDWIDTH)) if self._complexes.get(n) == ours
            ):
                yield f"delete the complex {name}", partial(self._change_complexes, {name: ""})


def execd_has_our_hooks() -> bool:
    """Return whether execd runs with the configuration that names them, which shows in our sensor's lock."""
    return node_drain.is_locked(site.SENSOR_LOCK)


def nudge_execd() -> None:
    """Store the global configuration unchanged. Otherwise execd does not notice that its own was added or deleted."""
    qconf.store("-Mconf", "global", qconf.show("-sconf"))
