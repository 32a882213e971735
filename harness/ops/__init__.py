"""Inputs, definitions and meters for the ops."""
