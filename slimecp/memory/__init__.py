"""Memory: what a job will need, what it uses, and when caches are released."""
