"""Plugins to run and to copy, written against the `slime.*` imports."""
