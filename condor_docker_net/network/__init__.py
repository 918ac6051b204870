"""Links, addresses, the firewall, loopback relays and the Docker network driver."""
