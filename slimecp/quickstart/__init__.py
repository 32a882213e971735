"""A small hybrid model and a task that it learns in minutes on a CPU."""
