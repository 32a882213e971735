"""Threads, ports, child processes and durable writes."""
