"""Speculative decoding in a CPU engine, where SGLang would demand AMX and verify greedily at every temperature.

Drafts are chains. `slimecp.engine.draft` refuses the flags that ask for more.
"""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from slimecp.cpu import draft_kernels


def decode_with_drafts() -> None:
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    MHATokenToKVPool._init_kv_copy_and_warmup = lambda self: None  # a Triton kernel, which only trees need
    torch.cuda.synchronize = lambda device=None: None  # Qwen3-Next's draft calls it whatever the device
    _attend_to_candidates()
    _keep_a_state_for_each_candidate()
    _sample_as_without_a_draft()


def _attend_to_candidates() -> None:
    # A batch's `seq_lens` count only the tokens that are settled. GPU back ends add the others themselves.
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    extend = TorchNativeAttnBackend.forward_extend

    def extend_or_verify(self: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, *rest: Any, **named: Any) -> Any:
        if batch.forward_mode.is_target_verify():
            batch = _lengthened(batch, batch.spec_info.draft_token_num)
        return extend(self, q, k, v, layer, batch, *rest, **named)

    def backend_of_step(runner: Any, step: int) -> Any:
        backend = TorchNativeAttnBackend(runner)
        decode = backend.forward_decode
        backend.forward_decode = lambda q, k, v, layer, batch, *rest, **named: decode(
            q, k, v, layer, _lengthened(batch, step), *rest, **named
        )
        return backend

    def backends_of_steps(factory: Any) -> Any:
        # The first guess comes from the pass that extends the draft's cache.
        steps = [backend_of_step(factory.draft_model_runner, step) for step in range(1, factory.speculative_num_steps)]
        return SimpleNamespace(attn_backends=steps, init_forward_metadata=lambda batch: None) if steps else None

    TorchNativeAttnBackend.forward_extend = extend_or_verify
    DraftBackendFactory.create_decode_backend = backends_of_steps
    DraftBackendFactory.create_draft_extend_backend = lambda factory: TorchNativeAttnBackend(factory.draft_model_runner)


def _lengthened(batch: Any, tokens: int) -> Any:
    longer = copy.copy(batch)
    longer.seq_lens, longer.extend_seq_lens = batch.seq_lens + tokens, torch.full_like(batch.seq_lens, tokens)
    return longer


def _keep_a_state_for_each_candidate() -> None:
    # A recurrent state cannot be rolled back, so it is only written once the verdict is in.
    from sglang.srt.layers.attention import hybrid_linear_attn_backend
    from sglang.srt.layers.attention.linear import gdn_backend
    from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel

    decode = gdn_backend.causal_conv1d_update

    def convolve(x: Tensor, *rest: Any, **named: Any) -> Tensor:
        return (draft_kernels.convolve_candidates if x.ndim == 3 else decode)(x, *rest, **named)

    gdn_backend.causal_conv1d_update = convolve
    TritonGDNKernel.target_verify = staticmethod(draft_kernels.delta_rule_over_candidates)
    hybrid_linear_attn_backend.scatter_mamba_states_after_mtp_verify = draft_kernels.keep_accepted_states


def _sample_as_without_a_draft() -> None:
    # Every token is drawn from the policy, by the plain sampler. The draft only decides how many draws are kept.
    from sglang.srt.layers import sampler
    from sglang.srt.speculative import eagle_utils

    def draw_and_verify(*, target_probs: Tensor, **named: Any) -> None:
        drawn = sampler.sampling_from_probs_torch(target_probs.flatten(0, 1))
        draft_kernels.verify_tree_greedy_cpu(target_predict=drawn.view(target_probs.shape[:2]), **named)

    eagle_utils._verify_uses_greedy = lambda is_all_greedy, **_: is_all_greedy
    eagle_utils.sampling_softmax = lambda logits, temperatures: (logits.float() / temperatures).softmax(-1)
    eagle_utils.top_k_renorm_prob, eagle_utils.top_p_renorm_prob = keep_top_k, keep_top_p
    eagle_utils.tree_speculative_sampling_target_only = draw_and_verify


def keep_top_k(probs: Tensor, counts: Tensor) -> Tensor:
    """Not renormalised, since the plain sampler too measures top-p against the whole distribution."""
    ranks = probs.argsort(-1, descending=True).argsort(-1)
    return probs * (ranks < counts.unsqueeze(1))


def keep_top_p(probs: Tensor, shares: Tensor) -> Tensor:
    falling, order = probs.sort(-1, descending=True)
    likelier = torch.empty_like(probs).scatter_(-1, order, falling.cumsum(-1) - falling)
    return probs * (likelier <= shares.unsqueeze(1))
