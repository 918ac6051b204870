"""The commands. They parse and print; the other rooms do the work."""
