"""Work outside a job's process tree: `track`, `orphan`, and the containers that a job starts."""
