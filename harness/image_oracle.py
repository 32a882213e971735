"""Samples with images, and what transformers and its image processor make of them, one sample at a time."""

import numpy as np
import torch
import transformers

from harness import oracle
from harness.models import load_reference
from slimecp.batch import TrainSequence
from slimecp.image_spans import Image, ImageSpan

PLACEHOLDER, TOKEN_SIDE = 261, 32  # of `tiny_checkpoint`
# A low base and a wide head, so that each of the three positions shows. The last frequencies all take time.
_ROPE = {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 0.25, "mrope_section": [4, 2, 2]}
SHAPE = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "head_dim": 64,
    "rope_parameters": _ROPE | {"mrope_interleaved": True},
    "vision_config": {"depth": 2, "hidden_size": 24, "intermediate_size": 40},
}


def random_image(rows, columns, seed):
    size = rows * TOKEN_SIDE, columns * TOKEN_SIDE, 3
    return Image.of(np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8))


def sequence_of(prompt, response, index=0, placeholder=PLACEHOLDER):
    """Both are lists of images and of lists of tokens. Only the response's text is trained on."""
    tokens, mask, spans = [], [], []
    for number, part in enumerate([*prompt, *response]):
        if is_image := isinstance(part, Image):
            spans.append(ImageSpan(len(tokens), *(size // TOKEN_SIDE for size in part.pixels.shape[:2]), part))
            part = [placeholder] * spans[-1].tokens
        tokens += part
        mask += [not is_image] * len(part) * (number >= len(prompt))
    reward = float(np.random.default_rng(index).normal())
    arrays = np.array(tokens, np.int32), np.array(mask, bool)
    return TrainSequence(*arrays, sum(mask), reward, index=index, image_spans=tuple(spans))


class Viewer:
    """A checkpoint that is shown each sample's images."""

    def __init__(self, folder, model=None):
        self.model = model or load_reference(folder)
        self._processor = transformers.AutoImageProcessor.from_pretrained(folder)
        # transformers takes every placeholder for an image's, so those get the id of a video's, which no sample has.
        self.model.config.image_token_id = self._mark = self.model.config.video_token_id

    def inputs(self, sequence):
        tokens = torch.tensor(sequence.tokens).long()[None]
        for span in sequence.image_spans:
            tokens[0, span.start : span.stop] = self._mark
        inputs = {"input_ids": tokens, "use_cache": False}
        if not sequence.image_spans:
            return inputs | {"position_ids": torch.arange(tokens.shape[1]).expand(3, 1, -1)}
        images = [span.image.pixels.copy() for span in sequence.image_spans]
        pixels = self._processor(images, do_resize=False, input_data_format="channels_last", return_tensors="pt")
        return inputs | {"mm_token_type_ids": (tokens == self._mark).int(), **pixels}

    def logits(self, sequence):
        """Those that predict the response."""
        return self.model(**self.inputs(sequence)).logits[0, sequence.prompt_length - 1 : -1]

    def log_probs(self, sequence):
        targets = torch.tensor(sequence.tokens[sequence.prompt_length :]).long()
        return (self.logits(sequence) / oracle.TEMPERATURE).log_softmax(-1).gather(1, targets[:, None])[:, 0]

    def weights(self, read=lambda parameter: parameter):
        tower = {name: read(each).detach().clone() for name, each in self.model.named_parameters() if "visual" in name}
        return oracle.text_weights(self.model, read) | tower

    def gradients(self, sequences):
        """Of the first step of GRPO, whose ratios are 1."""
        losses = [-each.reward * self.log_probs(each) for each in sequences]
        oracle.mean_of_samples(losses, sequences).backward()
        return self.weights(lambda parameter: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)

    def mtp_losses(self, head, sequence):
        """Of `mtp_oracle.Mtp`, for each trained token. Row t has token t + 1's embedding and token t's position."""
        seen = {}
        text = self.model.model.language_model
        with text.register_forward_pre_hook(lambda _, __, keywords: seen.update(keywords), with_kwargs=True):
            hidden = self.model.model(**self.inputs(sequence)).last_hidden_state[:, :-1]
        normed = head.mtp.pre_fc_norm_embedding(seen["inputs_embeds"][:, 1:]), head.mtp.pre_fc_norm_hidden(hidden)
        joined, positions = head.mtp.fc(torch.cat(normed, -1)), seen["position_ids"][-3:, :, :-1]
        drafted = head.mtp(inputs_embeds=joined, position_ids=positions, use_cache=False).last_hidden_state
        places = sequence.prompt_length + torch.tensor(sequence.loss_mask).nonzero()[:, 0]
        labels = torch.tensor(sequence.tokens).long()[places]
        return torch.nn.functional.cross_entropy(self.model.lm_head(drafted)[0, places - 2], labels, reduction="none")
