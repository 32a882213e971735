"""Loads users' functions, builds their `args`, and says where they fail or hang."""
