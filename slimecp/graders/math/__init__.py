"""Decides whether a mathematical answer is right."""
