"""Multi-turn agents: an agent calls an adapter as its model API, and its turns become samples."""
