"""All that is particular to HTCondor: its hooks, its ads, chirp, and its epoch files."""
