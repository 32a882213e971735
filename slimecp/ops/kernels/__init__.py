"""Triton kernels and their launches. Nothing imports this package until the Triton back end is asked for.

Token strides are compile-time constants: of a run-time one Triton notes only whether 16 divides it, and would read a
slice of a fused projection (4,120 wide for the 27B at TP4) one element at a time. Token offsets are int64.
"""
