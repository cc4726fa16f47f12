"""Workloads that read the same in two libraries, each written once as a function of the library."""
