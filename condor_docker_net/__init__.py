"""A network namespace and exact totals for every HTCondor job."""

__version__ = "0.1.0"
