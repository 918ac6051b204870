"""System calls, processes, BPF and the kernel's small files."""
