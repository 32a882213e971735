"""`slimecp init`: writes random starting weights for a config.json, so that a model can be trained from scratch."""

import argparse
import json
import math
from pathlib import Path

from slimecp.blocks.model_table import weight_table
from slimecp.cli.export import check_output
from slimecp.config.architecture import read_architecture
from slimecp.config.hub import TOKENIZER_FILES, local_folder
from slimecp.data.tokenizer import Tokenizer, checkpoint_tokenizer
from slimecp.errors import JobError, UsageError


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    origin = local_folder(args.hf_checkpoint, "--hf-checkpoint", TOKENIZER_FILES)
    model = read_architecture(origin)
    in_place = args.out.resolve() == origin.resolve() and not any(origin.glob("*.safetensors"))
    check_output(args.out, args.force or in_place)
    tokenizer = _tokenizer(args.tokenizer, model.vocab_size) if args.tokenizer else None
    config = json.loads((origin / "config.json").read_bytes())
    sections = (config, config.get("text_config") or {})
    declared = next(
        (section[key] for section in sections for key in ("dtype", "torch_dtype") if section.get(key)), None
    )
    has_tower = "vision_config" in config

    from slimecp.weights.random_weights import DTYPES, write_random_weights  # imports torch, which takes seconds

    if (dtype := args.dtype or declared or "float32") not in DTYPES:
        raise UsageError(f"{origin / 'config.json'} asks for the dtype {dtype!r}; give --dtype")
    prefix = "model.language_model." if has_tower else "model."
    try:
        written = write_random_weights(model, weight_table(model), origin, args.out, dtype, args.seed, prefix)
        if tokenizer is not None:
            tokenizer.save_pretrained(args.out)
    except OSError as error:
        raise JobError(f"cannot write the model to {args.out}: {error}") from None
    count = sum(math.prod(stored.shape) for name, stored in written.items() if name not in model.buffers)
    print(f"Wrote {count:,} random parameters in {dtype} to {args.out}")
    if has_tower:
        print("It has no vision tower: only the text model is trained")
    if not any(args.out.glob("tokenizer*")):
        print("It has no tokenizer, which training needs: copy one there, or give --tokenizer")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "slimecp init", description="Write random starting weights for a config.json.", allow_abbrev=False
    )
    parser.add_argument(
        "--hf-checkpoint",
        required=True,
        metavar="CONFIG_DIR",
        help="folder or hub name with the config.json; its tokenizer is copied, and its weights are not read",
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the folder to write")
    parser.add_argument("--tokenizer", metavar="MODEL", help="folder or hub name to take the tokenizer from instead")
    parser.add_argument("--seed", type=int, default=1234, help="equal seeds give equal weights (default: 1234)")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), help="default: that of config.json, else float32")
    parser.add_argument("--force", action="store_true", help="replace a model that is already in the output folder")
    return parser


def _tokenizer(name: str, vocab_size: int) -> Tokenizer:
    folder = local_folder(name, "--tokenizer", TOKENIZER_FILES)
    try:
        tokenizer = checkpoint_tokenizer(str(folder), False)
    except UsageError as error:
        raise UsageError(str(error).replace("--hf-checkpoint", "--tokenizer", 1)) from None
    if len(tokenizer) > vocab_size:
        raise UsageError(
            f"--tokenizer {name} has {len(tokenizer)} tokens, but config.json's vocab_size is {vocab_size}"
        )
    return tokenizer
