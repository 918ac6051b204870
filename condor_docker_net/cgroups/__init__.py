"""Creates, reads and removes a run's parent cgroup, on cgroup v1 and v2."""
