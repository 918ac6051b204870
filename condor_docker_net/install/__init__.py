"""Setting a node up, and finding out what is wrong with it."""
