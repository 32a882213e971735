"""An estimate of one engine's time for a pass, from the bytes that it reads and the FLOPs that it does."""

from collections import Counter
from dataclasses import dataclass

from slimecp.config import Config
from slimecp.config.fp8 import has_fp8_weights
from slimecp.planner.engine_cache import EngineCache, engine_flags, flag_number
from slimecp.planner.engine_weights import block_weights
from slimecp.planner.hardware import Gpu
from slimecp.planner.links import LINK_EFFICIENCY
from slimecp.planner.step_time import ATTENTION_EFFICIENCY, MEMORY_EFFICIENCY, PRODUCT_EFFICIENCY, product_speed

DRAFT_STEPS = 3
_DRAFT_BLOCKS = 2
# Assumed chances that a drafted token is accepted once those before it are: 2.8 and 1.8 tokens a pass at three steps.
_TRAINED_HEAD, _STALE_HEAD = 0.767, 0.47
_SUM_LATENCY = {False: 7e-6, True: 4e-5}  # of a sum over the ranks, by whether it crosses nodes


@dataclass(frozen=True)
class Overheads:
    """Seconds of a pass that neither bytes nor FLOPs explain. The defaults are assumed, for CUDA graphs."""

    block: float = 12.5e-6  # a layer is a mixer and a feed-forward block, or one of them
    request: float = 5e-6


ON_A_GPU = Overheads()


class Decoder:
    """Each rank reads its share of the weights that a pass meets, and the whole cache of each running sample."""

    def __init__(
        self,
        config: Config,
        gpu: Gpu,
        card: int,
        accept_length: float | None = None,
        overheads: Overheads = ON_A_GPU,
    ) -> None:
        model, flags, cache = config.architecture, engine_flags(config), EngineCache.of(config)
        ranks, width = config.cluster.rollout_num_gpus_per_engine, config.dtype_bytes
        blocks = Counter(block for layer in model.stack for block in layer.blocks)
        self.gpu, self.card = gpu, card
        self.cache_tokens, requests = cache.limits(card)
        self.most_running = min(requests, config.engine.sglang_server_concurrency)
        self.shares_prompts = not flags.get("disable_radix_cache")

        drafts = "speculative_algorithm" in flags
        steps = drafts * int(flag_number(flags, "speculative_num_steps") or DRAFT_STEPS)
        self._verified = (flag_number(flags, "speculative_num_draft_tokens") or steps + 1) if drafts else 1
        chance = _TRAINED_HEAD if config.mtp.enable_mtp_training else _STALE_HEAD
        self.accept_length = min(accept_length or (1 - chance ** (steps + 1)) / (1 - chance), steps + 1)

        # Each of these is in seconds. A step of the draft is one more layer, and the output head.
        memory, products = gpu.memory_speed * MEMORY_EFFICIENCY, product_speed(config, gpu) * ranks
        fp8, head = has_fp8_weights(config), model.vocab_size * model.hidden_size
        weights = [(count / ranks / memory, block_weights(block, width, fp8)) for block, count in blocks.items()]
        self._dense = sum(scale * each.dense for scale, each in weights)
        self._experts = [(scale * each.experts, 1 - each.routed_share) for scale, each in weights if each.experts]
        self._token = model.token_flops / products / (2 if fp8 else 1)
        self._head, self._head_token = width * head / ranks / memory, 2 * head / products
        self._steps, self._draft_share = steps, steps * _DRAFT_BLOCKS / blocks.total()

        attention = products * ATTENTION_EFFICIENCY / PRODUCT_EFFICIENCY
        self._pair = model.pair_flops / attention
        keys = [layer.token / memory / cache.replicas for layer in cache.layers]
        self._cached_token = max(sum(keys), self._verified * self._pair) + steps * max(keys, default=0)
        # A state is read and written. Verification writes one for each token, and then copies the accepted one.
        states = sum(layer.request for layer in cache.layers) / memory / cache.replicas
        self._request = states * (3 + self._verified if drafts else 2) + overheads.request

        crosses = ranks > config.cluster.num_gpus_per_node
        link = min(gpu.nvlink, gpu.network * config.cluster.num_gpus_per_node) if crosses else gpu.nvlink
        sums = blocks.total() * (ranks > 1)
        self._summed_token = sums * 2 * (ranks - 1) / ranks * width * model.hidden_size / (link * LINK_EFFICIENCY)
        self._fixed = (blocks.total() * overheads.block + sums * _SUM_LATENCY[crosses]) * (1 + self._draft_share)

    def token_seconds(self, running: float, context: float) -> float:
        """For each running sample to grow by one token. `context` is the sum of their lengths."""
        tokens = running * self._verified
        seconds = self._layers(tokens) + max(self._head, tokens * self._head_token)
        if self._steps:
            seconds += self._draft_share * self._layers(running)
            seconds += self._steps * max(self._head, running * self._head_token)
        return (seconds + self._fixed + running * self._request + context * self._cached_token) / self.accept_length

    def prefill_seconds(self, tokens: float, cached: float = 0) -> float:
        """As a part of a large batch."""
        return tokens * (self._token + self._summed_token + (cached + tokens / 2) * self._pair)

    def _layers(self, tokens: float) -> float:
        weights = self._dense + sum(seconds * (1 - missed**tokens) for seconds, missed in self._experts)
        return max(weights, tokens * self._token) + tokens * self._summed_token
