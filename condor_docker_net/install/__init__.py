"""Installs, checks and removes the plugin on a host: `setup`, `doctor` and `setup --remove`."""
