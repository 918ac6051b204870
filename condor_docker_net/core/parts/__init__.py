"""The parts of a run: one file for each concern, which owns its state, its set-up and its teardown."""

from .adopted_work import AdoptedWork, Adoption
from .bridge import Bridge
from .cgroup import Cgroup, run_of
from .connection_log import ConnectionLog, Tracer
from .container import Container
from .device_health import DeviceHealth
from .devices import Devices
from .duties import DutyBook, DutyFile
from .guests import Guests
from .hooks import AdminHooks
from .limiter import Limiter
from .link import Link
from .listeners import Listeners, Steering
from .namespace import Namespace
from .ports import Ports
from .process_mover import ProcessMover
from .rehearsal import Rehearsal
from .sockets import Sockets
from .traffic_policy import TrafficPolicy

# In the order in which they start. They stop and are released in reverse.
PARTS = (
    *(DutyFile, Container, Namespace, TrafficPolicy, Bridge, Link, Rehearsal, ConnectionLog, Ports),
    *(Cgroup, Sockets, Listeners, AdoptedWork, Guests),  # after the link, so that all is dead before it is cut
    *(Devices, AdminHooks),  # last, so that the finish hooks still find all the rest
)
