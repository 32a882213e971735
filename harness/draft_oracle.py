"""The MTP head as an engine's draft, from transformers' own layers. No code of slimecp or SGLang."""

import torch

from harness.mtp_oracle import Mtp

_TIE = 1e-3


class Draft(Mtp):
    @torch.no_grad()
    def policy_states(self, tokens):
        return self._shared[0](input_ids=tokens, use_cache=False).last_hidden_state

    def forward(self, tokens, earlier_states):
        """Its states and logits after each of a batch's tokens, given the state that each token was chosen from."""
        text, output = self._shared
        normed = self.mtp.pre_fc_norm_embedding(text.embed_tokens(tokens)), self.mtp.pre_fc_norm_hidden(earlier_states)
        states = self.mtp(inputs_embeds=self.mtp.fc(torch.cat(normed, -1)), use_cache=False).last_hidden_state
        return states, output(states)

    @torch.no_grad()
    def verifying_passes(self, prompt, response, steps):
        """How many the policy needs after its prefill. None if rounding could change one of the guesses."""
        tokens = torch.tensor([[*prompt, *response]])
        settled_states, settled, passes = self.policy_states(tokens), len(prompt) + 1, 0
        while settled < tokens.shape[1]:
            states = settled_states[:, : settled - 1]
            for _ in range(min(steps, tokens.shape[1] - settled)):
                own, logits = self(tokens[:, 1:settled], states)
                scores, guesses = logits[0, -1].topk(2)
                if scores[0] - scores[1] < _TIE:
                    return None
                if guesses[0] != tokens[0, settled]:
                    break
                states, settled = torch.cat([states, own[:, -1:]], 1), settled + 1
            settled, passes = settled + 1, passes + 1
        return passes
