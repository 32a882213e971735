"""The largest micro-batch that a job's flags allow."""

from dataclasses import dataclass

from slimecp.config import Config

_ASSUMED_PROMPT = 2048
_HOW_TO_SAY = "give --rollout-max-context-len if you know better"


@dataclass(frozen=True)
class Workload:
    context_len: int  # the longest sample, prompt included
    micro_batch_tokens: int  # over all CP ranks

    @classmethod
    def of(cls, config: Config, context_len: int) -> "Workload":
        if budget := token_budget(config):
            return cls(context_len, max(budget, context_len))  # a longer sample gets a micro-batch to itself
        return cls(context_len, context_len * config.parallel.micro_batch_size)


@dataclass(frozen=True)
class Context:
    length: int
    source: str  # how the flags gave it, for the user


def token_budget(config: Config) -> int | None:
    parallel = config.parallel
    if parallel.use_dynamic_batch_size and parallel.max_tokens_per_gpu:
        return parallel.max_tokens_per_gpu * parallel.context_parallel_size
    return None


def implied_context(config: Config) -> Context:
    rollout = config.rollout
    prompt, response = rollout.rollout_max_prompt_len, rollout.rollout_max_response_len
    if rollout.rollout_max_context_len:
        return Context(rollout.rollout_max_context_len, "--rollout-max-context-len")
    if prompt and config.algorithm.loss_type == "sft_loss":  # the prompt is the whole conversation
        return Context(prompt, "--rollout-max-prompt-len")
    if prompt and response:
        return Context(prompt + response, "--rollout-max-prompt-len + --rollout-max-response-len")
    if response:
        source = f"--rollout-max-response-len + an assumed prompt of {_ASSUMED_PROMPT:,}; {_HOW_TO_SAY}"
        return Context(response + _ASSUMED_PROMPT, source)
    if budget := token_budget(config):
        return Context(budget, f"assumed from --max-tokens-per-gpu x CP, which limits no sample; {_HOW_TO_SAY}")
    if "seq_length" in config.given and config.no_effect.seq_length > 0:
        return Context(config.no_effect.seq_length, f"assumed from --seq-length, which limits no sample; {_HOW_TO_SAY}")
    return Context(config.architecture.max_positions, f"the model's own limit, as no flag gives one; {_HOW_TO_SAY}")
