"""Reads the configuration, and evaluates the knobs that differ by job. Both use HTCondor's syntax."""
