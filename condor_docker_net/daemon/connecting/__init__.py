"""Giving a job its network, and keeping its policy in force."""
