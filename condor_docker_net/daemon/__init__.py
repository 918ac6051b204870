"""The root daemon: its sockets, who may ask what, its upkeep, and the wiring of core, parts and scheduler."""
