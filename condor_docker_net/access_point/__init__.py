"""The ingest service, which fills the access point's ledger. condor_master runs it; it drops to HTCondor's user."""
