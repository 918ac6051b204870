"""The ingest service, which fills the access point's ledger and keeps job ads current. condor_master runs it."""
