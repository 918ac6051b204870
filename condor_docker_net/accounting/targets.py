"""Works out which networks a person means by an address, a network, a traffic class or a host."""

import contextlib
import socket
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_network

from ..values import OUTSIDE
from .connections import Target


class Place:
    """A name that may be a traffic class on one node, and not on another."""

    def __init__(self, name: str, port: int | None) -> None:
        self.name, self._port = name, port
        self.was_found = False
        self._host: list[IPv4Network | IPv6Network] | None = None

    def target(self, classes: Mapping[str, Sequence[str]]) -> Target:
        """Return the target on a node with these traffic classes. It has no networks if the name means nothing."""
        if self.name.lower() == OUTSIDE:
            self.was_found = True
            return Target([ip_network(text) for texts in classes.values() for text in texts], self._port, inside=False)
        networks = [ip_network(text) for text in classes.get(self.name.lower(), ())] or self._look_up()
        self.was_found |= bool(networks)
        return Target(networks, self._port)

    def _look_up(self) -> list[IPv4Network | IPv6Network]:
        with contextlib.suppress(ValueError):
            network = ip_network(self.name, strict=False)
            mapped = getattr(network.network_address, "ipv4_mapped", None) if network.num_addresses == 1 else None
            return [ip_network(mapped) if mapped else network]
        if self._host is None:
            found = []
            with contextlib.suppress(OSError, UnicodeError):
                found = socket.getaddrinfo(self.name, None)
            self._host = [ip_network(str(entry[4][0]).partition("%")[0]) for entry in found]
        return self._host
