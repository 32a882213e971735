"""Images for tests and benchmarks, and a multi-turn plugin that is written the way slime's example is."""

import base64
import io

import numpy as np
import PIL.Image

KEYS = ("--multimodal-keys", '{"image":"images"}')
MULTI_TURN = ("--custom-generate-function-path", "harness.image_task.generate")
# Like Qwen3.5's, it takes content as text or as parts.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def noise(seed, width=96, height=64):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def uri_of(picture):
    return f"data:image/png;base64,{base64.b64encode(encoded(picture)).decode()}"


def pixels_in(uri):
    return np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))


async def generate(args, sample, sampling_params):
    """Two turns, with a screenshot between them. Each posts expanded ids and all images so far.

    A row's metadata may give the screen's `text`, ask for a `stray` placeholder, or ask for the `built_in` generator.
    """
    import torch
    from qwen_vl_utils import process_vision_info
    from slime.rollout import sglang_rollout
    from slime.utils.http_utils import post
    from slime.utils.processing_utils import build_processor_kwargs, encode_image_for_rollout_engine

    if sample.metadata.get("built_in"):
        return await sglang_rollout.generate(args, sample, sampling_params)
    state, url = (
        sglang_rollout.GenerateState(args),
        f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate",
    )
    processed = [state.processor(text=sample.prompt, **build_processor_kwargs(sample.multimodal_inputs))]
    sample.tokens = list(processed[0]["input_ids"][0])
    for turn in range(2):
        image_data = [encode_image_for_rollout_engine(image) for image in sample.multimodal_inputs["images"]]
        request = {"input_ids": sample.tokens, "image_data": image_data, "sampling_params": sampling_params}
        meta_info = (await post(url, request | {"return_logprob": True}))["meta_info"]
        scored = meta_info.get("output_token_logprobs", [])
        tokens, log_probs = [entry[1] for entry in scored], [entry[0] for entry in scored]
        sample.append_response_tokens(args, tokens=tokens, log_probs=log_probs, meta_info=meta_info)
        if turn or sample.status is sample.Status.ABORTED:
            break
        text = {"type": "text", "text": sample.metadata.get("text", "And now?")}
        message = {"role": "user", "content": [{"type": "image", "image": noise(7, 70, 150)}, text]}
        images, videos = process_vision_info([message])
        shown = state.tokenizer.apply_chat_template(
            [message], chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True
        )
        processed.append(state.processor(text=shown, images=images, videos=videos))
        stray = [state.processor.image_token_id] if sample.metadata.get("stray") else []
        sample.append_response_tokens(args, tokens=processed[-1]["input_ids"][0] + stray, trainable=False)
        sample.multimodal_inputs["images"].extend(images)
    keys = ("pixel_values", "image_grid_thw")
    sample.multimodal_train_inputs = {key: torch.cat([each[key] for each in processed]) for key in keys}
    sample.response = state.tokenizer.decode(sample.tokens[len(sample.tokens) - sample.response_length :])
    return sample
