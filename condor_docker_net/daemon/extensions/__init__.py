"""The admin's hooks and device plugins."""
