"""From rows with images to the trainer's sequences, against a scripted engine."""

import copy
import pickle
import re
import threading

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch

from harness.image_task import MULTI_TURN, encoded, noise, pixels_in, uri_of
from harness.scripted_engine import Reply
from slimecp.data.stored_values import pack, unpack
from slimecp.data.tokenizer import load_processor
from slimecp.engine.command import server_environment
from slimecp.errors import JobError, UsageError
from slimecp.generation import dumps
from slimecp.image_spans import Image
from slimecp.images import decoding
from slimecp.images.format import PAD, PLACEHOLDER
from slimecp.images.pictures import Picture
from slimecp.sample import Sample
from slimecp.tracking.report import write_report
from slimecp.tracking.samples_file import append_samples
from tests.generation.test_sft import SFT

EXPANDED = PLACEHOLDER.replace(PAD, PAD * 6)
STREAMING = "--custom-generate-function-path slime.rollout.sglang_streaming_rollout.generate_streaming"


def rows_seen(sequences):
    """Which `noise` each one's first image is."""
    known = {Image.of(np.asarray(noise(row))): row for row in range(10)}
    return [known[each.image_spans[0].image] for each in sequences]


@pytest.mark.parametrize("flags", ["", STREAMING], ids=["built-in", "streaming"])
def test_a_rollout_decodes_each_image_once_off_the_loop(seeing, monkeypatch, flags):
    threads, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *a: threads.append(threading.current_thread().name) or decode(*a))
    rollouts = seeing.open(f"{flags} --apply-chat-template --n-samples-per-prompt 4 --rollout-max-prompt-len 99")
    samples = rollouts.generate(0).samples
    assert [name.partition("_")[0] for name in threads] == ["images"] * 2
    assert rows_seen(rollouts.to_sequences(samples)) == [1] * 4 + [2] * 4
    assert len({id(each.image_spans[0].image) for each in samples}) == 2
    for request in seeing.engine.requests:
        assert seeing.tokenizer.decode(request["input_ids"]) == samples[0].prompt
    assert {pixels_in(*each["image_data"]).tobytes() for each in seeing.engine.requests} == {
        noise(row).tobytes() for row in (1, 2)
    }

    sample = samples[0]
    processed = load_processor(str(seeing.model))(text=sample.prompt, **sample.multimodal_inputs)
    assert sample.tokens[: -sample.response_length] == processed["input_ids"][0]
    assert set(sample.multimodal_train_inputs) == {"pixel_values", "image_grid_thw"}
    for key, value in sample.multimodal_train_inputs.items():
        torch.testing.assert_close(value, processed[key])


def test_each_sample_may_draw_on_its_own_picture():
    image = Image.of(np.asarray(noise(0)))
    drawn = Picture(image)
    untouched = copy.deepcopy(drawn)
    PIL.ImageDraw.Draw(drawn).rectangle((0, 0, 9, 9), "red")
    assert not untouched.is_loaded
    assert np.array_equal(untouched, noise(0)) and np.array_equal(image.pixels, noise(0))
    for each in (copy.deepcopy(drawn), pickle.loads(pickle.dumps(drawn)), unpack(pack(drawn))):
        assert each.getpixel((5, 5)) == (255, 0, 0)


def test_limits_count_an_images_tokens(seeing):
    rows = [{"input": "<image>q", "label": "1", "images": [uri_of(noise(0, width))]} for width in (96, 128, 96)]
    seeing.write_rows("prompts.jsonl", rows)
    assert seeing.open("--rollout-max-prompt-len 9").dataset_size == 2
    seeing.engine.window = 11
    with pytest.raises(UsageError, match="row 2: the prompt has 11 tokens"):
        seeing.open()


def test_an_image_that_vanishes_during_the_job_is_named_with_its_row(seeing):
    (path := seeing.folder / "a.png").write_bytes(encoded(noise(44)))
    seeing.write_rows("prompts.jsonl", [{"input": "<image>", "label": "1", "images": ["a.png"]}])
    rollouts = seeing.open()
    path.unlink()
    with pytest.raises(JobError, match=r"prompts.jsonl, row 1: an image \(.*a.png\) does not exist"):
        rollouts.generate(0)


def test_an_engine_that_expands_otherwise_is_noticed(seeing, monkeypatch):
    monkeypatch.setattr(seeing.engine, "_prompt_length", lambda request: 77)
    with pytest.raises(JobError, match="read 77 tokens where the request has 9"):
        seeing.open().generate(0)


def test_a_multi_turn_plugin_that_posts_expanded_ids(seeing):
    rollouts = seeing.open("--apply-chat-template", *MULTI_TURN)
    samples = rollouts.generate(0).samples
    sequences = rollouts.to_sequences(samples)
    assert rows_seen(sequences) == [1, 1, 2, 2]
    screen = pixels_in(seeing.engine.requests[-1]["image_data"][1])
    for sample, sequence in zip(samples, sequences, strict=True):
        _, span = sequence.image_spans
        assert span.image is sequences[0].image_spans[1].image
        assert np.array_equal(span.image.pixels, screen)
        assert (span.rows, span.columns) == (5, 2) and span.start > sequence.prompt_length
        assert seeing.tokenizer.decode(sequence.tokens[sequence.prompt_length :][sequence.loss_mask]) == "okok"
        assert not any(picture.is_loaded for picture in sample.multimodal_inputs["images"])


@pytest.mark.parametrize("said", [PAD, PLACEHOLDER, "<|video_pad|>", "<image>"])
def test_an_episode_ends_where_no_engine_could_read_it(seeing, said):
    refusal = Reply("Prompt has 3 image placeholders but 2 image inputs were provided", status=400)
    seeing.engine.script = lambda prompt, request: refusal if "<image>" in prompt else Reply(f"a{said}")
    rollouts = seeing.open("", *MULTI_TURN)
    samples = rollouts.generate(0).samples
    assert len(seeing.engine.requests) == (8 if said == "<image>" else 4)
    assert {sample.status for sample in samples} == {Sample.Status.TRUNCATED}
    assert [len(each.image_spans) for each in rollouts.to_sequences(samples)] == [2] * 4


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("sample.multimodal_train_inputs = state.processor.image_processor(images[:1])", "lacks that image"),
        ("sample.multimodal_train_inputs['image_grid_thw'] *= 2", "not this model's patches"),
        ("sample.multimodal_train_inputs['pixel_values_videos'] = [0]", "video is not supported"),
        ("del sample.tokens[1]", "image 1 of 2 needs a run of 6"),
        ("await post(url, {'input_ids': sample.tokens, 'image_data': [url] * 2})", "fetch no address"),
        ("process_vision_info([{'content': [{'type': 'image', 'image': url}]}])", "only where a data file gives"),
    ],
)
def test_a_plugins_mistake_is_named(seeing, mistake, message):
    seeing.write_plugin(f"""
        from harness import image_task
        from qwen_vl_utils import process_vision_info
        from slime.rollout.sglang_rollout import GenerateState
        from slime.utils.http_utils import post
        async def generate(args, sample, sampling_params):
            await image_task.generate(args, sample, sampling_params)
            state, images, url = GenerateState(args), sample.multimodal_inputs["images"], "{seeing.engine.url}/generate"
            {mistake}
            return sample
    """)
    with pytest.raises(JobError, match=f"plugin.generate.*{message}"):
        seeing.open("--custom-generate-function-path plugin.generate").generate(0)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("{}", None),
        ("{'multimodal_train_inputs': [dict(s.multimodal_train_inputs) for s in samples]}", None),
        ("{'tokens': [list(s.tokens) for s in samples]}", "multimodal_train_inputs lacks that image"),
    ],
)
def test_a_conversion_hook_never_loses_images_silently(seeing, columns, message):
    seeing.write_plugin(f"""
        def convert(args, samples):
            samples = samples[::-1]
            lengths = [s.response_length for s in samples]
            return dict(tokens=[s.tokens for s in samples], response_lengths=lengths, rewards=[1] * 4) | {columns}
    """)
    rollouts = seeing.open("--custom-convert-samples-to-train-data-path plugin.convert")
    samples = rollouts.generate(0).samples
    if message:
        with pytest.raises(JobError, match=message):
            rollouts.to_sequences(samples)
    else:
        assert rows_seen(rollouts.to_sequences(samples)) == [2, 2, 1, 1]


def test_a_partial_rollout_keeps_its_images_through_a_checkpoint(seeing):
    seeing.write_plugin("""
        async def reward(args, sample):
            while len(calls) < 6:  # until the slow group has reached the engine
                await asyncio.sleep(0.01)
            return 1
    """)
    flags, slow = "--partial-rollout --custom-rm-path plugin.reward --save run --save-interval 1", noise(3).tobytes()

    def script(prompt, request):
        seeing.calls.append(prompt)
        return Reply("half", hang=pixels_in(*request["image_data"]).tobytes() == slow)

    seeing.engine.script = script
    rollouts = seeing.open(f"{flags} --over-sampling-batch-size 3")
    rollouts.generate(0)
    rollouts.save(0)
    assert len((seeing.folder / "run/rollout/data_state_0000000.msgpack").read_bytes()) < 1.5 * len(slow)

    seeing.engine.script = lambda prompt, request: Reply("ok")
    rollouts = seeing.open(flags)
    rollouts.rewind(0, "run")
    samples = rollouts.generate(1).samples
    assert rows_seen(rollouts.to_sequences(samples)) == [3, 3, 4, 4]
    assert seeing.tokenizer.decode(samples[0].tokens) == f"{EXPANDED}qhalfok"
    assert sum(pixels_in(*each["image_data"]).tobytes() == slow for each in seeing.engine.requests) == 4
    assert np.array_equal(samples[0].multimodal_inputs["images"][0], noise(3))


def test_dumps_keep_each_image_once_and_replay(seeing):
    samples = seeing.open("--save-debug-rollout-data {rollout_id}.pt", *MULTI_TURN).generate(0).samples
    assert (seeing.folder / "0.pt").read_bytes().count(b"data:image/png") == 3
    assert np.array_equal(dumps.load_samples(seeing.folder / "0.pt")[0].multimodal_inputs["images"][0], noise(1))
    replay = seeing.open("--load-debug-rollout-data {rollout_id}.pt")
    sequences = replay.to_sequences(replay.generate(0).samples)
    assert [list(each.image_spans) for each in sequences] == [each.image_spans for each in samples]


def test_evaluation_sends_images_keeps_no_pixels_and_the_report_shows_them(seeing):
    rows = [{"input": "<image>", "label": "1", "photo": uri_of(noise(9))}]
    seeing.write_rows("held.jsonl", rows)
    (seeing.folder / "sets.yaml").write_text("datasets: [{name: a, path: held.jsonl, multimodal_keys: {image: photo}}]")
    seeing.write_plugin("def log(rollout_id, args, data, extra): calls.extend(data['a']['samples'])")
    flags = "--eval-interval 1 --eval-config sets.yaml --custom-eval-rollout-log-function-path plugin.log"
    rollouts = seeing.open(f"{flags} --metrics-file metrics.jsonl")
    (seeing.folder / "metrics.jsonl").write_text('{"rollout/step": 0, "rollout/raw_reward": 0}\n')
    rollouts.evaluate(0)
    assert np.array_equal(pixels_in(*seeing.engine.requests[0]["image_data"]), noise(9))
    assert seeing.calls[0].image_spans is None

    append_samples(rollouts.config, 0, rollouts.generate(0).samples)
    page = write_report([seeing.folder / "metrics.jsonl"]).read_text()
    shown = {uri: pixels_in(uri) for uri in re.findall(r'<img alt="[^"]*" src="([^"]*)"', page)}
    grey = [np.asarray(noise(row).convert("L")).ravel() for row in range(10)]
    likest = [np.corrcoef([each.mean(2).ravel(), *grey])[0, 1:].argmax() for each in shown.values()]
    assert sorted(likest) == [1, 2, 9]
    assert "img-src data:" in page


def test_sft_trains_on_the_answer_and_never_on_an_image(seeing):
    turns = [("user", "<image>q"), ("assistant", "a"), ("user", "<image>"), ("assistant", "b")]
    messages = [{"role": role, "content": content} for role, content in turns]
    rows = [{"input": messages, "label": "1", "images": [uri_of(noise(row)), uri_of(noise(0))]} for row in (1, 2, 3)]
    seeing.write_rows("prompts.jsonl", rows)
    rollouts = seeing.open(f"{SFT} --val-size 1 --eval-interval 1")
    sequences = rollouts.to_sequences(rollouts.generate(0).samples) + rollouts.validation_sequences()
    assert rows_seen(sequences) == [1, 2, 3]
    whole = seeing.tokenizer.apply_chat_template(messages, tokenize=False).replace("<image>", EXPANDED)
    for each in sequences:
        assert seeing.tokenizer.decode(each.tokens) == whole
        assert (
            seeing.tokenizer.decode(each.tokens[each.prompt_length :][each.loss_mask]) == "a<|im_end|>\nb<|im_end|>\n"
        )


def test_a_teacher_sees_the_images_and_no_stray_placeholder(seeing, monkeypatch):
    from slimecp.generation import distillation, http
    from slimecp.system.event_loop import run

    seeing.engine.script = lambda prompt, request: Reply(f"ab{PAD}c")
    rollouts, asked = seeing.open("--rm-url http://127.0.0.1:1/generate"), []
    sample = rollouts.generate(0).samples[0]

    async def teacher(url, request):
        asked.append(request)
        ids = seeing.tokenizer.encode(seeing.tokenizer.decode(request["input_ids"]).replace(PAD, "!" * 6))
        return {"meta_info": {"input_token_logprobs": [[-1.0, token, None] for token in ids]}}

    monkeypatch.setattr(http, "post", teacher)
    sample.reward = run(distillation.reward_func(rollouts._args, sample))
    distillation.post_process_rewards(rollouts._args, [sample])
    assert seeing.tokenizer.decode(asked[0]["input_ids"]) == f"{PLACEHOLDER}qab"
    assert np.array_equal(pixels_in(*asked[0]["image_data"]), noise(1))
    assert (sample.loss_mask, sample.teacher_log_probs.tolist()) == ([1, 1, 0, 0], [-1, -1, 0, 0])


def test_engines_keep_no_features_of_a_tower_that_trains(seeing, monkeypatch):
    monkeypatch.setenv("SGLANG_VLM_CACHE_SIZE_MB", "500")
    assert server_environment(seeing.open().config)["SGLANG_VLM_CACHE_SIZE_MB"] == "0"
    assert "SGLANG_VLM_CACHE_SIZE_MB" not in server_environment(seeing.open("--freeze-params-name-list visual").config)
