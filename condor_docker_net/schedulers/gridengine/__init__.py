"""All that is particular to Grid Engine: its two hooks, its description of a job, and its accounts."""
