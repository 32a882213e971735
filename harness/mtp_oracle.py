"""The MTP head from transformers' own layers, on one sample at a time. No code of slimecp."""

import copy
import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from harness import oracle
from harness.models import load_reference


class Mtp(torch.nn.Module):
    """Position t joins the embedding of token t + 1 with the policy's normed state at t, and predicts token t + 2."""

    def __init__(self, folder):
        super().__init__()
        policy = load_reference(folder).requires_grad_(False)
        text = getattr(policy.model, "language_model", policy.model)
        self._shared = text, policy.lm_head  # in a tuple, so that they are no parameters of the head
        config = copy.deepcopy(text.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.mtp = type(text)(config)
        self.mtp.embed_tokens = None
        self.mtp.pre_fc_norm_embedding, self.mtp.pre_fc_norm_hidden = (copy.deepcopy(self.mtp.norm) for _ in "eh")
        self.mtp.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        stored = load_file(folder / "model.safetensors")
        self.load_state_dict({name: _stored_value(stored, name, config) for name in self.state_dict()})

    def logits(self, tokens):
        """Row t is for token t + 2."""
        (text, output), tokens = self._shared, torch.as_tensor(tokens).long()[None]
        hidden = text(input_ids=tokens, use_cache=False).last_hidden_state[:, :-1]
        normed = self.mtp.pre_fc_norm_embedding(text.embed_tokens(tokens[:, 1:])), self.mtp.pre_fc_norm_hidden(hidden)
        joined = self.mtp.fc(torch.cat(normed, -1))
        return output(self.mtp(inputs_embeds=joined, use_cache=False).last_hidden_state)[0]

    def per_label(self, sequence):
        """The loss of each trained token that has two before it, and whether it is the head's first choice."""
        places = sequence.prompt_length + torch.tensor(sequence.loss_mask).nonzero()[:, 0]
        places = places[places >= 2]
        logits, labels = self.logits(sequence.tokens)[places - 2], torch.tensor(sequence.tokens).long()[places]
        return F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1) == labels


class MiMoMtp(Mtp):
    """As SGLang's draft: the state comes before the embedding, and the first embedding is left out."""

    def __init__(self, folder):
        torch.nn.Module.__init__(self)
        policy = load_reference(folder).requires_grad_(False)
        self._shared, size = (policy.model, policy.lm_head), policy.config.hidden_size
        layer = copy.deepcopy(policy.model.layers[0])
        layer.token_layernorm, layer.hidden_layernorm, layer.final_layernorm = (
            copy.deepcopy(policy.model.norm) for _ in range(3)
        )
        layer.input_proj = torch.nn.Linear(2 * size, size, bias=False)
        self.model = torch.nn.ModuleDict({"mtp_layers": torch.nn.ModuleList([layer])}).requires_grad_()
        stored = load_file(folder / "model.safetensors")
        self.load_state_dict({name: stored[name] for name in self.state_dict()})

    def logits(self, tokens):
        (text, output), tokens = self._shared, torch.as_tensor(tokens).long()[None]
        layer, places = self.model.mtp_layers[0], torch.arange(tokens.shape[1] - 1)[None]
        hidden = text(input_ids=tokens, use_cache=False).last_hidden_state[:, :-1]
        embeddings = text.embed_tokens(tokens[:, 1:]) * (places > 0)[..., None]
        joined = layer.input_proj(torch.cat([layer.hidden_layernorm(hidden), layer.token_layernorm(embeddings)], -1))
        mask = torch.full((1, 1, places.numel(), places.numel()), -torch.inf).triu(1)
        mixed = layer(joined, attention_mask=mask, position_embeddings=text.rotary_emb(joined, places))
        return output(layer.final_layernorm(mixed))[0]


def _stored_value(stored, name, config):
    if not (fused := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name)):
        return stored[name]
    experts = (
        [stored[f"{fused[1]}.{number}.{part}_proj.weight"] for part in fused[2].split("_")]
        for number in range(config.num_experts)
    )
    return torch.stack([torch.cat(parts) for parts in experts])


def step(folder, sequences, scale=0.2):
    """Returns the outcome of one step of the head, each label's loss, and the share of labels that it predicted."""
    head = (MiMoMtp if json.loads((folder / "config.json").read_text())["model_type"] == "mimo" else Mtp)(folder)
    losses, hits = (torch.cat(column) for column in zip(*map(head.per_label, sequences), strict=True))
    (scale * losses.mean()).backward()
    trained, optimizer = oracle.adamw(head)
    norm = torch.nn.utils.clip_grad_norm_(trained, oracle.CLIP).item()
    optimizer.step()
    weights, gradients = oracle.text_weights(head), oracle.text_weights(head, lambda parameter: parameter.grad)
    return (
        oracle.Outcome([losses.mean().item()], [norm], weights, gradients),
        losses.detach(),
        hits.float().mean().item(),
    )
