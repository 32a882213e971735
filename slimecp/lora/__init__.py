"""LoRA's adapters: their modules, start, merge and PEFT files."""
