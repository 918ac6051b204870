"""One package for each batch scheduler. None imports another."""
