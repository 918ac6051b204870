"""What feeds the access point's ledger. The schedd runs it, as HTCondor's own user."""
