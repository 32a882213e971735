"""Triton kernels and their launches. Nothing imports this package until the Triton back end is asked for."""
