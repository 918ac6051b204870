"""A job's network: namespaces, links, addresses, bridges, the firewall, shaping, relays and traffic counters."""
