"""HTCondor as we speak to it: knobs, ads, chirp and the table of attributes."""
