"""The model and its checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from slimecp.config.flags import flag


def _shape(help: str) -> Any:
    return flag(None, help, derived="from config.json")


@dataclass(frozen=True)
class ModelConfig:
    """Model

    Shapes come from `config.json` in --hf-checkpoint. Shape flags are optional, and given ones are checked against it.
    """

    gdn_backend: Literal["auto", "triton", "torch", "fla"] = flag(
        "auto", "Kernels of the recurrent mixers and the output head. `auto` is Triton on a GPU and torch on a CPU."
    )
    trust_remote_code: bool = flag(False, "Let the checkpoint's own Python code run, for its tokenizer.")
    bf16: bool = flag(None, "Train and generate in bfloat16.", derived="on with a GPU")
    fp32: bool = flag(None, "Train and generate in float32.", derived="on without a GPU")
    quantization_aware: bool = flag(
        False, "Compute with the weights rounded as FP8 engines have them. The gradient updates the exact ones."
    )

    num_layers: int = _shape("Layers.")
    hidden_size: int = _shape("Width of the residual stream.")
    ffn_hidden_size: int | None = _shape("Width of the dense MLP.")
    num_attention_heads: int = _shape("Query heads.")
    group_query_attention: bool = _shape("Query heads share key-value heads.")
    num_query_groups: int = _shape("Key-value heads.")
    kv_channels: int = _shape("Width of an attention head.")
    vocab_size: int = _shape("Vocabulary size.")
    disable_bias_linear: bool = _shape("Linear layers have no bias.")
    add_qkv_bias: bool = _shape("The query, key and value projections do have one.")
    swiglu: bool = _shape("Gated SiLU MLP.")
    squared_relu: bool = _shape("MLP without a gate, with the square of ReLU.")
    qk_layernorm: bool = _shape("Queries and keys are normalised per head.")
    normalization: str = _shape("Kind of norm.")
    norm_epsilon: float = _shape("Its epsilon.")
    apply_layernorm_1p: bool = _shape("Norms scale by 1 + weight.")
    position_embedding_type: str = _shape("Kind of position embedding.")
    use_rotary_position_embeddings: bool = _shape("Older spelling of `--position-embedding-type rope`.")
    rotary_percent: float = _shape("Share of each head that is rotated.")
    rotary_base: float = _shape("Rotary theta.")
    use_rope_scaling: bool = _shape("Rotary frequencies are rescaled.")
    rotary_interleaved: bool = _shape("Neighbouring columns are rotated together.")
    rotary_scaling_factor: float = _shape("Factor by which the rotary embedding is stretched; 1 is none.")
    mscale: float = _shape("YaRN's `mscale`.")
    mscale_all_dim: float = _shape("YaRN's `mscale_all_dim`.")
    multi_latent_attention: bool = _shape("Keys and values are expanded from a latent.")
    q_lora_rank: int | None = _shape("Width of the queries' latent.")
    kv_lora_rank: int | None = _shape("Width of the latent of keys and values.")
    qk_head_dim: int | None = _shape("In latent attention, the columns of a key that are not rotated.")
    qk_pos_emb_head_dim: int | None = _shape("Those that are.")
    v_head_dim: int | None = _shape("Width of a value in latent attention.")
    post_self_attn_layernorm: bool = _shape("Attention's output is normalised.")
    post_mlp_layernorm: bool = _shape("So is the MLP's.")
    attention_output_gate: bool = _shape("Attention output has a sigmoid gate.")
    untie_embeddings_and_output_weights: bool = _shape("The output matrix is separate from the embedding.")
    is_hybrid_model: bool = _shape("Some layers are Mamba-2.")
    hybrid_layer_pattern: str | None = _shape(
        "Each layer's one block: `M` Mamba-2, `*` attention, `-` MLP, `E` experts."
    )
    hybrid_override_pattern: str | None = _shape("Older spelling of `--hybrid-layer-pattern`.")
    mamba_num_heads: int | None = _shape("Heads of Mamba-2.")
    mamba_head_dim: int | None = _shape("Their width.")
    mamba_num_groups: int | None = _shape("Their groups.")
    mamba_state_dim: int | None = _shape("Size of their state, for each channel.")
    num_experts: int | None = _shape("Routed experts per layer.")
    moe_router_topk: int | None = _shape("Experts per token.")
    moe_ffn_hidden_size: int | None = _shape("Width of an expert.")
    moe_shared_expert_intermediate_size: int | None = _shape("Width of the shared expert.")
    moe_latent_size: int | None = _shape("Width to which tokens are narrowed for the routed experts.")
    moe_shared_expert_gate: bool = _shape("The shared expert has a sigmoid gate.")
    moe_router_score_function: str = _shape("Router activation.")
    moe_router_pre_softmax: bool = _shape("A softmax router's weights are not normalised over the chosen experts.")
    moe_router_enable_expert_bias: bool = _shape("A bias for each expert steers the router's choice.")
    moe_router_topk_scaling_factor: float = _shape("Factor of the routed experts' weights.")
    moe_router_num_groups: int = _shape("Groups of experts.")
    moe_router_group_topk: int = _shape("Groups from which a token's experts may come.")
    moe_layer_freq: str = _shape("Which layers have experts: 1 for all, or a list such as `[1,1,1,1]`.")


@dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints"""

    hf_checkpoint: str = flag(None, "Folder or hub name of the model: tokenizer, config and first weights.")
    ref_load: str | None = flag(
        None, "Folder or hub name of the reference weights; also the start when --load holds nothing."
    )
    ref_ckpt_step: int | None = flag(None, "Saved step of --ref-load to use.", at_least=0, needs="ref_load")
    load: str | None = flag(None, "Resume from this folder if it holds a checkpoint.", path=True)
    save: str | None = flag(None, "Folder for checkpoints and metrics. The last rollout is always saved.", path=True)
    save_interval: int | None = flag(None, "Rollouts between checkpoints that are kept.", at_least=1)
    safety_save_minutes: float = flag(
        30.0,
        "Between those, save after at most this much work. The next checkpoint replaces such a one. 0 is off.",
        at_least=0,
        needs="save",
    )
    save_hf: str | None = flag(
        None, "Export a Hugging Face folder at each save and at the end; may hold `{rollout_id}`.", path=True
    )
    keep_last_checkpoints: int | None = flag(None, "Delete all but this many checkpoints.", at_least=1, needs="save")
    keep_best_checkpoints: int | None = flag(None, "Also keep this many that evaluated best.", at_least=1)
    best_checkpoint_metric: str | None = flag(
        None, "By this metric, such as `eval/aime`.", needs="keep_best_checkpoints"
    )
    best_checkpoint_mode: Literal["max", "min"] | None = flag(
        None,
        "Whether its highest or its lowest value is best.",
        derived="min for a loss, else max",
        needs="keep_best_checkpoints",
    )
    exit_duration_in_mins: float | None = flag(
        None, "Save and end after the first rollout that ends this long after the start.", above=0
    )
    auto_resume: bool = flag(False, "If --save holds a checkpoint, go on from it, whatever --load and --finetune say.")
    async_save: bool = flag(False, "Write checkpoints in the background.", needs="save")
    no_save_optim: bool = flag(False, "Leave optimizer state out of checkpoints.", needs="save")
    no_load_optim: bool = flag(False, "Resume with a fresh optimizer.", needs="load")
    finetune: bool = flag(False, "Take only the weights: short for --no-load-optim --start-rollout-id 0.", needs="load")
    start_rollout_id: int | None = flag(
        None, "Force the first rollout id. With 0 the data starts afresh too.", at_least=0
    )

    hf_dir: Path | None = None  # see `Config.model_dir`
    ref_dir: Path | None = None  # the local folder of --ref-load, when that is given
    after_restart: bool = False  # resume from what this job has saved, whatever the flags that loaded its start
    earlier_rollouts: int = 0  # that the weights had been trained on before rollout 0, in earlier stages

    @property
    def lower_is_better(self) -> bool:
        mode = self.best_checkpoint_mode
        return mode == "min" if mode else str(self.best_checkpoint_metric).endswith("loss")
