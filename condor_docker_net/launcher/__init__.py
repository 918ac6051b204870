"""The launcher, which HTCondor executes for a job: a C program, and its Python twin for nodes without a compiler."""
