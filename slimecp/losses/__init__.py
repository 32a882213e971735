"""From hidden states to log-probs, and from log-probs to advantages and losses."""
