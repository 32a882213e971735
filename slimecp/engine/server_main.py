"""The process of one SGLang server. It takes SGLang's own flags."""

import gc
import os
import sys
import tempfile
from pathlib import Path

from slimecp.config.architecture import read_config_json
from slimecp.engine.cache_scales import keep_cache_scales
from slimecp.engine.command import API_KEY_VARIABLE, FP8_VARIABLE, KEY_VARIABLE, QUANTISER_VARIABLE
from slimecp.engine.kimi_expansions import derive_expansions_in_place
from slimecp.engine.overshoot import skip_states_past_the_end
from slimecp.engine.retraction import keep_routed_experts


def hide_megatron() -> None:
    """SGLang's debugging tools import it if they can.

    On a GPU, that puts torch_memory_saver into a mode that refuses CUDA graphs. On a CPU it fails to load a library.
    """
    sys.modules["megatron"] = None  # type: ignore[assignment]


def model_type_of(argv: list[str]) -> str:
    return read_config_json(Path(argv[argv.index("--model-path") + 1])).get("model_type", "")


def mend_scheduler(argv: list[str]) -> None:
    if "--model-path" in argv and model_type_of(argv) == "kimi_linear":
        derive_expansions_in_place()
    if "--enable-return-routed-experts" in argv:
        keep_routed_experts()
    if "--speculative-algorithm" in argv:
        skip_states_past_the_end()


def quantise_if_asked() -> None:
    if FP8_VARIABLE in os.environ:
        keep_cache_scales()
    if QUANTISER_VARIABLE in os.environ:
        from slimecp.engine.quantised_start import quantise_while_loading

        quantise_while_loading()


def teach_transformers() -> None:
    from slimecp.engine.model_configs import register_model_configs

    register_model_configs()


def main(argv: list[str]) -> None:
    gc.disable()  # collections during the imports find nothing and take seconds
    if argv[argv.index("--device") + 1] == "cpu":
        from slimecp.cpu.sglang import install

        install(model_type_of(argv))
    if argv[argv.index("--nnodes") + 1] == "1":
        # The default rendezvous listens on every interface.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.gettempdir()}/rendezvous"

    from sglang.launch_server import run_server
    from sglang.srt.entrypoints import http_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.utils.auth import add_api_key_middleware

    # Given as flags, the keys would show in the process list, in the log and in /server_info.
    api_key, admin_key = (os.environ.pop(variable, None) or None for variable in (API_KEY_VARIABLE, KEY_VARIABLE))
    if api_key or admin_key:
        add_api_key_middleware(http_server.app, api_key=api_key, admin_api_key=admin_key)
    # The server's call to its own /freeze_gc comes before it listens, when warm-up is skipped. The job makes it later.
    http_server._freeze_gc_after_server_warmup = lambda server_args: None
    mend_scheduler(argv)  # for schedulers that are forked
    quantise_if_asked()
    teach_transformers()
    gc.freeze()
    gc.enable()
    load_plugins()
    run_server(prepare_server_args(argv))


if __name__ in ("__main__", "__mp_main__"):  # the latter in a scheduler, which is spawned and never runs `main`
    hide_megatron()
if __name__ == "__main__":
    main(sys.argv[1:])
elif __name__ == "__mp_main__":
    mend_scheduler(sys.argv)
    quantise_if_asked()
    teach_transformers()
