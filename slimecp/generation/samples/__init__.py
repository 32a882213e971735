"""Generates, scores and checks the samples of one prompt."""
