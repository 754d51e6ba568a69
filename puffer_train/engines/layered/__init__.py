"""The fused GPU engine for policies that do not fit a block: a kernel for each layer."""
