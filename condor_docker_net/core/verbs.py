"""What the handlers of the daemon's verbs are given, and what they return."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..wire import protocol
from ..wire.protocol import Reply as Reply


@dataclass(frozen=True)
class Peer:
    """The process that is asking, as the kernel describes it."""

    pid: int
    uid: int
    parent: int
    grandparent: int
    supervisor: int | None  # of the job for which the process is a hook
    on_host_network: bool


def reply(*texts: str, word: bytes = protocol.OK) -> Reply:
    return Reply(word, [text.encode(errors="replace") for text in texts])


def refusal(reason: str) -> Reply:
    return reply(reason, word=protocol.REFUSED)


PASS = Reply(protocol.PASS)

# By name: a handler, which takes the Core, the Peer and the arguments; and their number, or None for any.
Verbs = dict[str, tuple[Callable[..., Awaitable[Reply]], int | None]]
Handle = Callable[..., Awaitable[Reply]]  # answers any verb; it takes the Core, the Peer, the verb and the arguments
