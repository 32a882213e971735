"""Model families on megatron-core. Weight tables import without torch; `build` needs Megatron."""
