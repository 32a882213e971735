"""From files to prompts, and the position in them."""
