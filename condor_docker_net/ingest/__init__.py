"""What feeds the access point's ledger. condor_master runs it, and it becomes HTCondor's own user."""
