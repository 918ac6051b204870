"""A run's parent cgroup, on v1 and v2: make, read, remove."""
