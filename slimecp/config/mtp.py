"""Whether the MTP flags fit the model and the rest of the job."""

from collections.abc import Iterator

from slimecp.config.job import Config


def mtp_problems(config: Config) -> Iterator[str]:
    options, model = config.mtp, config.known_architecture
    if options.enable_mtp_training and not options.mtp_num_layers:
        yield "--enable-mtp-training needs --mtp-num-layers 1"
    if options.mtp_num_layers and model is not None and model.mtp_layer is None:
        yield (
            f"--mtp-num-layers: a {model.model_type} model has no MTP head that can be trained; Qwen3.5, Qwen3-Next "
            "and MiMo have one. Without the MTP flags, engines and exports keep whatever head the checkpoint has"
        )
