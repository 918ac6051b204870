"""The protocol of the daemon's socket, its client, and the steps that the launcher performs."""
