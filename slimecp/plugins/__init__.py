"""The `slime.*` modules that plugins import, and the hooks that run in the trainer."""
