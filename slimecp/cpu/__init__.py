"""What Megatron and SGLang need to run without a GPU.

Whatever is done only here is missing from the path that users run. So each change says why a GPU does without it.
"""
