"""What a DHCP server grants. It is apart from dhcp.py so that a node without leases need not load pyroute2."""

from dataclasses import dataclass

from ..errors import Error


class Refused(Error):
    """The server says that the address is not ours."""


@dataclass(frozen=True)
class Lease:
    """A DHCP lease. pyroute2 reads `ip`, `server_id` and `server_mac` by name. Times are seconds since 1970."""

    ip: str
    prefix: int
    gateway: str | None
    server_id: str
    server_mac: str
    renew_at: float
    rebind_at: float
    expires: float
