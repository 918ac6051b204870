"""The root daemon: its socket, who may ask what, a run's life, sampling and recovery."""
