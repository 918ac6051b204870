"""The measurements of `make bench`, which run as root on the sandbox's pool host."""
