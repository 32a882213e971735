"""The largest micro-batch that a job's flags allow."""

from collections.abc import Sequence
from dataclasses import dataclass

from slimecp.config import Config
from slimecp.config.sharing import may_share, worth_sharing
from slimecp.planner.flops import causal_pairs, forward_flops

ASSUMED_PROMPT = 2048
_HOW_TO_SAY = "give --rollout-max-context-len if you know better"


@dataclass(frozen=True)
class Workload:
    context_len: int  # the longest sample, prompt included
    micro_batch_tokens: int  # over all CP ranks
    known_pairs: int | None = None

    @property
    def pairs(self) -> int:
        """Of a query and a key that it sees, where not known as if the samples were as long as they can be."""
        if self.known_pairs is not None:
            return self.known_pairs
        whole, rest = divmod(self.micro_batch_tokens, max(self.context_len, 1))
        return whole * causal_pairs(self.context_len) + causal_pairs(rest)

    @classmethod
    def of(cls, config: Config, context_len: int) -> "Workload":
        if budget := token_budget(config):
            return cls(context_len, max(budget, context_len))  # a longer sample gets a micro-batch to itself
        samples = config.parallel.micro_batch_size
        if not (prompt := shared_prompt(config, context_len)):
            return cls(context_len, context_len * samples)
        group = config.rollout.n_samples_per_prompt
        prompts = samples // (group % samples or samples)  # what is left of several groups may be packed together
        answer = min(config.rollout.rollout_max_response_len or context_len, context_len)
        # The longest prompt is not the worst, if a shorter one leaves room for longer answers.
        lengths = prompt, min(prompt, context_len - answer)
        return cls(context_len, max(prompts * n + samples * min(answer, context_len - n) for n in lengths))

    @classmethod
    def of_lengths(cls, lengths: Sequence[int], shared: Sequence[int] = ()) -> "Workload":
        pairs = sum(map(causal_pairs, lengths)) - sum(map(causal_pairs, shared))
        return cls(max(lengths, default=1), max(sum(lengths) - sum(shared), 1), pairs)

    @classmethod
    def of_step(cls, config: Config, context_len: int, samples: int) -> tuple[int, "Workload"]:
        """How many micro-batches a replica makes of that many full-length samples, and their mean."""
        room = cls.of(config, context_len).micro_batch_tokens
        if not (prompt := shared_prompt(config, context_len)):
            count = -(-samples // (room // context_len))
            return count, cls(context_len, -(-samples * context_len // count))
        group, part = config.rollout.n_samples_per_prompt, samples_on_one_prompt(config, context_len, prompt)
        copies = samples // group * -(-group // part) + -(-(samples % group) // part)
        whole = cls.of_lengths([context_len] * samples, [prompt] * (samples - copies))
        if token_budget(config):
            count = -(-copies // (room // (prompt + part * (context_len - prompt))))
        else:
            count = -(-copies // (config.parallel.micro_batch_size // part))
        return count, cls(context_len, -(-whole.micro_batch_tokens // count), whole.pairs // count)

    @classmethod
    def covering(cls, works: Sequence["Workload"]) -> "Workload":
        """At least as large as each, in every respect."""
        sizes = ((work.context_len, work.micro_batch_tokens, work.pairs) for work in works)
        return cls(*map(max, zip(*sizes, strict=True)))


@dataclass(frozen=True)
class Context:
    length: int
    source: str  # how the flags gave it, for the user
    from_flags: bool = True


def token_budget(config: Config) -> int | None:
    """The one that a flag gives. The default of budget.py is at most the context, and is planned as one sample."""
    parallel = config.parallel
    if config.packs and parallel.max_tokens_per_gpu:
        return parallel.max_tokens_per_gpu * parallel.context_parallel_size
    return None


def shared_prompt(config: Config, context_len: int) -> int:
    """The tokens that a group's samples are planned to share: the longest prompt, where the flags give it."""
    prompt = min(config.rollout.rollout_max_prompt_len or 0, context_len - 1)
    # Without its flag, the limit on prompts is just below the context, and says nothing of their length.
    if prompt < 1 or "rollout_max_prompt_len" not in config.given or not may_share(config):
        return 0
    model, samples = config.architecture, samples_on_one_prompt(config, context_len, prompt)
    saved, each = forward_flops(model, prompt, 0), forward_flops(model, context_len, context_len - prompt)
    return prompt if worth_sharing(config, (samples - 1) * saved, samples * each) else 0


def samples_on_one_prompt(config: Config, context_len: int, prompt: int) -> int:
    """How many of a group's full-length samples fit one micro-batch."""
    budget = token_budget(config)
    most = max((budget - prompt) // (context_len - prompt), 1) if budget else config.parallel.micro_batch_size
    return min(most, config.rollout.n_samples_per_prompt)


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
        source = f"--rollout-max-response-len + an assumed prompt of {ASSUMED_PROMPT:,}; {_HOW_TO_SAY}"
        return Context(response + ASSUMED_PROMPT, source)
    if budget := token_budget(config):
        return Context(budget, f"assumed from --max-tokens-per-gpu x CP, which limits no sample; {_HOW_TO_SAY}")
    if "seq_length" in config.given and config.no_effect.seq_length > 0:
        return Context(config.no_effect.seq_length, f"assumed from --seq-length, which limits no sample; {_HOW_TO_SAY}")
    source = f"the model's own limit, as no flag gives one; {_HOW_TO_SAY}"
    return Context(config.architecture.max_positions, source, from_flags=False)
