"""The ledgers, what passes between them, and the formats in which they report."""
