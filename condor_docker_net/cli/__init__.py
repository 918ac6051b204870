"""The commands. They parse options and print results; the other packages do the work."""
