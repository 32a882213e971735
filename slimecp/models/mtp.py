"""The MTP head. From a token's embedding and the final hidden state before that token, it predicts the next one.

The hidden states move one row later, and the tokens stay. So the policy's targets serve the head too, and a shared
prefix stays shared: its last row has another next token in each branch, but only one hidden state before it.
"""

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.models.common import MegatronConfig, Pack, RMSNorm, marked, new_parameter
from slimecp.models.layer import DecoderLayer
from slimecp.ops import SequenceLayout
from slimecp.ops.halos import plan_seams


class Mtp(nn.Module):
    def __init__(self, config: MegatronConfig, groups: ProcessGroupCollection) -> None:
        super().__init__()
        shape, self._tp, self._is_split = config.architecture, groups.tp, config.sequence_parallel
        self._form = shape.mtp_form
        self.pre_fc_norm_embedding = RMSNorm(config, shape.hidden_size, shape.norm_eps)
        self.pre_fc_norm_hidden = RMSNorm(config, shape.hidden_size, shape.norm_eps)
        joining = new_parameter(shape.hidden_size, 2 * shape.hidden_size, dtype=config.params_dtype)
        self.fc = nn.ParameterDict({"weight": marked(joining, is_summed_in_place=self._is_split)})
        self.layers = nn.ModuleList([DecoderLayer(config, groups, shape.layers + 1, spec=shape.mtp_layer)])
        self.norm = RMSNorm(config, shape.hidden_size, shape.norm_eps)

    def forward(
        self, embeddings: Tensor, hidden: Tensor, layout: SequenceLayout, positions: Tensor | None = None
    ) -> Tensor:
        """Input and output are [T, 1, H], or a share of T under sequence parallelism.

        A sample's first row means nothing. Among images, each row's `positions` are those of the token before it.
        """
        earlier = self._one_row_earlier(hidden, layout)
        # A new pack: the head's router is never replayed, and its backward follows at once, so nothing is recomputed.
        pack = Pack(layout=layout.with_first_tokens_apart())
        pack.layout.grid_positions = positions
        if self._form.blanks_first_embedding:
            is_first = self._own_share(pack.layout.positions(hidden.device)) == 0
            embeddings = embeddings.masked_fill(is_first[:, None, None], 0)
        joined = self._joined(self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(earlier))
        return self.norm(self.layers[0](F.linear(joined, self.fc["weight"]), packed_seq_params=pack))

    def _joined(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        return torch.cat([hidden, embeddings] if self._form.hidden_first else [embeddings, hidden], -1)

    def _own_share(self, rows: Tensor) -> Tensor:
        return rows.chunk(self._tp.size())[self._tp.rank()] if self._is_split else rows

    @torch.no_grad()
    def _one_row_earlier(self, hidden: Tensor, layout: SequenceLayout) -> Tensor:
        if self._is_split:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=self._tp)
        earlier = hidden.roll(1, 0)
        if seams := plan_seams(layout, 1, hidden.device):
            earlier[seams.rows] = layout.all_gather(hidden[seams.offered])[seams.halos]
        return self._own_share(earlier).clone() if self._is_split else earlier
