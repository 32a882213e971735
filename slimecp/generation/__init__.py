"""From prompt files to scored samples. Hooks arrive as plain callables, so nothing here knows about plugins."""
