"""From prompts to a scored batch."""
