"""The input of a hook's plan: the launcher's facts, the site's knobs, and a way to call the daemon's verbs."""

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ....wire.protocol import Reply
from ....wire.steps import Step, be_patient
from .site import Site


class StandInNeeded(Exception):
    """The next step must run as the job's user in the stand-in, not in the daemon. The text says why."""


@dataclass(frozen=True)
class Launch:
    fields: Sequence[bytes]
    site: Site
    ask: Callable[..., Awaitable[Reply]]  # takes a verb and its arguments; the stand-in's raises Unreachable

    def all(self, name: str) -> list[bytes]:
        wanted = name.encode()
        return [value for key, value in zip(self.fields[::2], self.fields[1::2], strict=False) if key == wanted]

    def __contains__(self, name: str) -> bool:
        return bool(self.all(name))

    def __getitem__(self, name: str) -> bytes:
        return (self.all(name) or [b""])[-1]

    @property
    def by_stand_in(self) -> bool:
        return "away" in self or "refused" in self

    @property
    def environment(self) -> dict[bytes, bytes]:
        """The launcher's environment variables that `getenv` steps have fetched so far."""
        return dict(entry.partition(b"=")[::2] for entry in self.all("env"))

    @property
    def errno(self) -> int:
        return int(self["errno"][:4])

    @property
    def failure(self) -> str:
        what = b" ".join((self["step"], self["object"])).decode(errors="replace").strip()
        return f"{what}: {os.strerror(self.errno)}"

    def patience(self, timeout: int, patience: int) -> list[Step]:
        """Return the steps that set the launcher's timeouts; none if the daemon is away, as the job may not need it."""
        return [] if "away" in self else be_patient(timeout, patience)
