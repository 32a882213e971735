"""A torch module for each kind of block. Weight tables import without torch; `build` needs Megatron."""
