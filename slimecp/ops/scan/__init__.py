"""The context-parallel scheme that all linear recurrences share."""
