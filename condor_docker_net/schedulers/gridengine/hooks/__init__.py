"""The programs that execd starts. `setup` copies them out, so they use only the standard library."""
