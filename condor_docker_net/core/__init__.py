"""A run's life under any scheduler. Parts, schedulers and the daemon use the names that are gathered here."""

from .failures import (
    NOT_COUNTED,
    NOT_STARTED,
    AddressLost,
    Blame,
    DeviceBroken,
    Failure,
    QuotaUsed,
    StartFailed,
    Verdict,
)
from .journal import CONVERTER, Entry
from .lifecycle import Admission, Core
from .node import Node
from .node_network import NodeNetwork, find_way_in
from .run import Details, Part, Run, Runs
from .scheduler import Scheduler
from .spec import RunSpec
from .tasks import Work, wait_up_to
from .verbs import PASS, Handle, Peer, Reply, Verbs, refusal, reply
