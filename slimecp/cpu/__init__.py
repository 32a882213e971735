"""What Megatron and SGLang need to run without a GPU. Nothing here is active on one."""
