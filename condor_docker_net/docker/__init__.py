"""Docker's interfaces: its API, its network driver protocol, its command line, and our proxy for jobs."""
