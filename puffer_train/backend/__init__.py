"""Devices: their compilers, caches, memory, launches and graphs."""
