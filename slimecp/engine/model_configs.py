"""Families whose `config.json` neither transformers nor SGLang can read without running the checkpoint's own code."""

from transformers import AutoConfig, Qwen2Config


class MiMoConfig(Qwen2Config):
    model_type = "mimo"


def register_model_configs() -> None:
    AutoConfig.register(MiMoConfig.model_type, MiMoConfig, exist_ok=True)
