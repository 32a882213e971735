"""A user's mistake ends the job with status 2 and its cause, before any worker starts."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from harness.jobs import TRAIN, run, write_rows


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--context-paralel-size 2", "--context-parallel-size"),
        ("--context-parallel-size 3", "--context-parallel-size"),
        ("--prompt-data absent.jsonl", "absent.jsonl"),
        ("--custom-generate-function-path broken.generate", "no_such_package"),
        ("--gdn-backend fla", "fla needs a GPU"),
        ("--ref-load incomplete", "model.norm.weight is missing"),
    ],
)
def test_exits_2_with_the_cause(checkpoint, tmp_path, flags, cause):
    write_rows(tmp_path / "prompts.jsonl", [{"input": "1+1", "label": "2"}])
    (tmp_path / "broken.py").write_text("import no_such_package\n")
    weights = shutil.copytree(checkpoint("llama"), tmp_path / "incomplete") / "model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if name != "model.norm.weight"}, weights)
    usual = (
        f"--hf-checkpoint {checkpoint('llama')} --device cpu --actor-num-gpus-per-node 2 --prompt-data prompts.jsonl "
        "--label-key label --rm-type math --num-rollout 1 --rollout-batch-size 2 --rollout-max-response-len 4"
    )
    output = run(tmp_path, *TRAIN, *usual.split(), *flags.split(), status=2)
    assert cause in output
    assert "Traceback" not in output
    assert "Ray" not in output
