"""Whether LoRA's flags fit the model and the rest of the job."""

from collections.abc import Iterator

from slimecp.blocks.lora import ALL_LINEAR, plan_adapters
from slimecp.config.job import FLAGS, Config
from slimecp.errors import UsageError

_EXCLUDED = {
    "freeze_params_name_list": "the whole model is frozen already; --exclude-modules leaves projections out",
    "only_train_params_name_list": "only adapters are trained; --target-modules chooses them",
    "ref_update_interval": "the reference model is the policy that the run started from",
}


def lora_problems(config: Config) -> Iterator[str]:
    if (lora := config.lora.settings) is None:
        return
    for key, reason in _EXCLUDED.items():
        if key in config.given:
            yield f"{FLAGS[key].name} is refused with --lora-rank: {reason}"
    if config.algorithm.use_critic:
        yield "--advantage-estimator ppo is refused with --lora-rank: a critic has no adapters"
    if not lora.targets:
        yield f"--lora-rank needs --target-modules, such as {ALL_LINEAR}"
    elif config.known_architecture is not None:
        try:
            plan_adapters(config.architecture, lora)
        except UsageError as error:
            yield str(error)
