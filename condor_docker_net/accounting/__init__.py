"""The node's and the access point's ledgers, their exports and queries, and the connection log."""
