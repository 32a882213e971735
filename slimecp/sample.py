"""One prompt and its response on the way from the data file to the trainer.

Plugins import this very class as `slime.utils.types.Sample`, so its fields and methods keep slime's names.
"""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar
from zlib import crc32

from slimecp.errors import JobError
from slimecp.image_spans import ImageSpan
from slimecp.routed_experts import RoutingShape, with_reply


class SampleStatus(Enum):
    PENDING = "pending"
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    ABORTED = "aborted"
    FAILED = "failed"


_STATUS_BY_FINISH_TYPE = {
    "stop": SampleStatus.COMPLETED,
    "length": SampleStatus.TRUNCATED,
    "abort": SampleStatus.ABORTED,
}


@dataclass
class SpecInfo:
    """Speculative-decoding counters, summed over a sample's engine calls."""

    spec_accept_token_num: int = 0
    spec_draft_token_num: int = 0
    spec_verify_ct: int = 0
    completion_token_num: int = 0

    @property
    def spec_accept_rate(self) -> float:
        return self.spec_accept_token_num / self.spec_draft_token_num if self.spec_draft_token_num else 0.0

    @property
    def spec_accept_length(self) -> float:
        return self.completion_token_num / self.spec_verify_ct if self.spec_verify_ct else 0.0

    def add(self, meta_info: Mapping[str, Any]) -> None:
        self.spec_accept_token_num += meta_info.get("spec_num_correct_drafts") or 0
        self.spec_draft_token_num += meta_info.get("spec_num_proposed_drafts") or 0
        self.spec_verify_ct += meta_info.get("spec_verify_ct") or 0
        self.completion_token_num += meta_info.get("completion_tokens") or 0


@dataclass
class PrefixCacheInfo:
    """Prefix-cache counters, summed over a sample's engine calls."""

    cached_tokens: int = 0
    total_prompt_tokens: int = 0

    @property
    def prefix_cache_hit_rate(self) -> float:
        return self.cached_tokens / self.total_prompt_tokens if self.total_prompt_tokens else 0.0

    def add(self, meta_info: Mapping[str, Any]) -> None:
        self.cached_tokens += meta_info.get("cached_tokens") or 0
        self.total_prompt_tokens += meta_info.get("prompt_tokens") or 0


@dataclass
class Sample:
    """Mutable, and open to extra attributes. The response is the tail of `tokens`, tool output included."""

    Status: ClassVar = SampleStatus

    group_index: int | None = None  # running number of the prompt
    index: int | None = None  # running number of the sample
    rollout_id: int | None = None  # shared by the siblings that one generator call returns; not the loop's counter

    prompt: str | list[dict[str, Any]] = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    source: str | None = field(default=None, kw_only=True)  # the set's name, if there are several
    source_row: int | None = field(default=None, kw_only=True)

    tokens: list[int] = field(default_factory=list)
    response: str = ""
    response_length: int = 0
    loss_mask: list[int] | None = None  # these three have one entry per response token
    rollout_log_probs: list[float] | None = None
    teacher_log_probs: list[float] | None = None

    image_spans: list[ImageSpan] | None = field(default=None, kw_only=True)  # in the order of `tokens`

    reward: Any = None  # a number, or a dict that --reward-key indexes
    status: SampleStatus = SampleStatus.PENDING
    remove_sample: bool = False  # keeps the sample in its group's statistics, and out of the loss

    weight_versions: list[str] = field(default_factory=list)
    spec_info: SpecInfo = field(default_factory=SpecInfo)
    prefix_cache_info: PrefixCacheInfo = field(default_factory=PrefixCacheInfo)
    non_generation_time: float = 0.0

    generate_function_path: str | None = None
    custom_rm_path: str | None = None
    session_id: str | None = None
    train_metadata: dict[str, Any] | None = None
    apply_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    # Plugins written for slime may set these. Only the images and the routed experts are read here.
    multimodal_inputs: Any = None  # {"images": Pillow's}
    multimodal_train_inputs: Any = None  # the processor's `pixel_values` and `image_grid_thw`, of all turns
    multimodal_train_input_id: Any = None
    rollout_routed_experts: Any = None  # [tokens - 1, layers, top-k], for --use-rollout-routing-replay
    rollout_top_p_token_ids: Any = None
    rollout_top_p_token_offsets: Any = None

    # The engines' replies and their tokens, trained on or not. An episode has the sum over its samples.
    sampled_turns: int = 0
    sampled_token_count: int = 0
    engine_failed: bool = False  # an engine or the router left a request unanswered, so no reward was earned
    returned_group: int | None = None  # which of the rollout function's groups it was in; this outranks `group_index`
    routed_tokens_checksum: int | None = None  # of the tokens that `rollout_routed_experts` has rows for

    @property
    def effective_response_length(self) -> int:
        return self.response_length if self.loss_mask is None else int(sum(self.loss_mask))

    def get_reward_value(self, args: Any) -> Any:
        return self.reward[args.reward_key] if args.reward_key else self.reward

    def append_response_tokens(
        self,
        args: Any = None,
        *,
        tokens: Iterable[int] | None = None,
        log_probs: Iterable[float] | None = None,
        trainable: bool = True,
        meta_info: Mapping[str, Any] | None = None,
        text: str | None = None,
        update_terminal_info: bool = True,
    ) -> None:
        """Extend text, tokens, mask and log-probs together. Tool output is appended with `trainable=False`.

        The lists grow in place, so samples that start from one prompt each need their own copy of its tokens.
        """
        new_tokens = [] if tokens is None else list(as_list(tokens))
        new_log_probs = [] if log_probs is None else list(as_list(log_probs))
        if not trainable and new_log_probs:
            raise ValueError("untrainable tokens were not sampled, so they cannot have log_probs")
        if trainable and len(new_log_probs) != len(new_tokens):
            raise ValueError(f"{len(new_tokens)} trainable tokens need as many log_probs, got {len(new_log_probs)}")
        if new_tokens:
            self._extend(new_tokens, new_log_probs if trainable else [0.0] * len(new_tokens), trainable)
        if text:
            self.response += text
        if meta_info is not None:
            if meta_info.get("routed_experts") is not None:
                self._take_routed_experts(meta_info, RoutingShape.of_args(args))
            self._count_engine_call(meta_info)
            if update_terminal_info:
                self._take_finish_reason(meta_info)

    def update_from_meta_info(self, args: Any, meta_info: Mapping[str, Any]) -> None:
        """Take statistics and status from the `meta_info` of an engine reply."""
        self.append_response_tokens(args, meta_info=meta_info)

    def to_dict(self) -> dict[str, Any]:
        """Every attribute, extra ones too. Lists are shared with the sample, not copied."""
        return vars(self) | {
            "status": self.status.value,
            "spec_info": asdict(self.spec_info),
            "prefix_cache_info": asdict(self.prefix_cache_info),
        }

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Sample":
        sample = Sample()
        vars(sample).update(data)
        sample.status = SampleStatus(sample.status)
        sample.spec_info = _counters(SpecInfo, data.get("spec_info"))
        sample.prefix_cache_info = _counters(PrefixCacheInfo, data.get("prefix_cache_info"))
        return sample

    def _extend(self, tokens: list[int], log_probs: list[float], trainable: bool) -> None:
        mask = [1] * self.response_length if self.loss_mask is None else self.loss_mask
        earlier_log_probs = self.rollout_log_probs
        if earlier_log_probs is None:
            if any(mask):
                raise ValueError("the earlier trainable tokens of this response have no rollout_log_probs")
            earlier_log_probs = [0.0] * self.response_length
        for name, values in (("loss_mask", mask), ("rollout_log_probs", earlier_log_probs)):
            if len(values) != self.response_length:
                raise ValueError(f"{name} has {len(values)} entries, but response_length is {self.response_length}")
        self.tokens = _extended(self.tokens, tokens)
        self.loss_mask = _extended(mask, [int(trainable)] * len(tokens))
        self.rollout_log_probs = _extended(earlier_log_probs, log_probs)
        self.response_length += len(tokens)

    def _take_routed_experts(self, meta_info: Mapping[str, Any], shape: RoutingShape) -> None:
        """A reply may repeat earlier rows, as newer weights choose them. A token keeps those it was sampled with."""
        held = self.rollout_routed_experts
        rows = with_reply(held, meta_info, len(self.tokens) - 1, shape)
        if rows is held:
            return
        tokens = array("q", as_list(self.tokens))
        # A plugin may have rewritten the tokens, or started over.
        if held is not None and len(held) <= len(rows) and self.routed_tokens_checksum == crc32(tokens[: len(held)]):
            rows[: len(held)] = held
        self.rollout_routed_experts, self.routed_tokens_checksum = rows, crc32(tokens[: len(rows)])

    def _count_engine_call(self, meta_info: Mapping[str, Any]) -> None:
        self.spec_info.add(meta_info)
        self.prefix_cache_info.add(meta_info)
        # A request that lived through a weight update reports one span per version.
        if spans := meta_info.get("weight_versions"):
            self.weight_versions.extend(span["version"] for span in spans)
        elif "weight_version" in meta_info:
            self.weight_versions.append(meta_info["weight_version"])

    def _take_finish_reason(self, meta_info: Mapping[str, Any]) -> None:
        finish_type = (meta_info.get("finish_reason") or {}).get("type", "")
        self.status = _STATUS_BY_FINISH_TYPE.get(finish_type, self.status)


def as_list(values: Any) -> list[Any]:
    """A list is returned as it is. Plugins may also hand over arrays or tensors, whose raw bytes are no values."""
    if isinstance(values, list):
        return values
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _extended(values: Any, more: list[Any]) -> list[Any]:
    """In place, because plugins keep their own names for these lists and assign them back later."""
    values = [] if values is None else as_list(values)
    values.extend(more)
    return values


def _counters[Counters: (SpecInfo, PrefixCacheInfo)](kind: type[Counters], stored: Any) -> Counters:
    return kind(**{each.name: (stored or {}).get(each.name, 0) for each in fields(kind)})


type Episode = Sample | list[Sample]  # a generator may return several siblings for one input
type Group = list[Episode]


def flatten(nested: Iterable[Any]) -> Iterator[Sample]:
    for item in nested:
        if isinstance(item, list | tuple):
            yield from flatten(item)
        else:
            yield item


class SampleError(JobError):
    """One sample could not be generated or scored. Its group may be dropped, or the job stopped."""

    def __init__(self, culprit: str, sample: Sample, problem: str) -> None:
        super().__init__(f"{culprit} failed on {name_sample(sample)}: {problem}")


def name_sample(sample: Sample) -> str:
    return f"sample {sample.index} (prompt {sample.prompt!r:.80})"
