"""Parses and amends the arguments of the starter's `docker create`."""

from dataclasses import dataclass

from ..wire.protocol import DOCKER_NETWORK, RUN_LABEL

_NETWORK = ("--network", "--net")
_CGROUP_PARENT = "--cgroup-parent"
# All other options of `docker create` take a value.
_SWITCHES = frozenset(
    "--disable-content-trust --help --init --interactive --no-healthcheck --oom-kill-disable --privileged "  # noqa: SIM905
    "--publish-all --quiet --read-only --rm --tty --use-api-socket".split()
)
_SHORT_SWITCHES = "iPqt"


@dataclass(frozen=True)
class Create:
    options: tuple[tuple[str, ...], ...]  # each is one word or two
    rest: tuple[str, ...]  # the image and the job's own command: never options, whatever they look like

    def _values(self, *names: str) -> list[str]:
        return [option[-1] if option[1:] else option[0].partition("=")[2] for option in self._named(*names)]

    def _named(self, *names: str) -> list[tuple[str, ...]]:
        return [option for option in self.options if option[0].partition("=")[0] in names]

    @property
    def networks(self) -> list[str]:
        """The networks that the job or the site asked for, other than Docker's default."""
        return [name for name in self._values(*_NETWORK) if name not in ("bridge", "default")]

    @property
    def cgroup_parent(self) -> str | None:
        return next(reversed(self._values(_CGROUP_PARENT)), None)

    def amended(self, cgroup_parent: str, network: str | None) -> list[str]:
        replaced = self._named(_CGROUP_PARENT, *(_NETWORK if network else ()))
        kept = [word for option in self.options if option not in replaced for word in option]
        ours = [f"{_CGROUP_PARENT}={cgroup_parent}", *([f"--network={network}"] if network else [])]
        return [*ours, *kept, *self.rest]


def our_network(run_id: str) -> str:
    return f"name={DOCKER_NETWORK},driver-opt={RUN_LABEL}={run_id}"


def parse(arguments: list[str]) -> Create:
    options = []
    position = 0
    while position < len(arguments) and (word := arguments[position]).startswith("-") and word not in ("-", "--"):
        if word.startswith("--"):
            takes_next = "=" not in word and word not in _SWITCHES
        else:
            takes_next = len(word[1:].lstrip(_SHORT_SWITCHES)) == 1
        options.append(tuple(arguments[position : position + 1 + takes_next]))
        position += 1 + takes_next
    return Create(tuple(options), tuple(arguments[position:]))
