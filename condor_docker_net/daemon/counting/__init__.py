"""Reading a run's counters, and passing the figures on: to ads, the ledger, metrics and the connection log."""
