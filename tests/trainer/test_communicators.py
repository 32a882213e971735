"""Every process group that training and a sync use has been opened before an engine measures free memory."""

import pytest
from torch.distributed import distributed_c10d

from harness.models import tiny_checkpoint
from harness.ranks import run_ranks
from harness.training import layout_flags, random_sequences, train_rollout, trainer_config
from slimecp.trainer import Trainer


def groups_used_by(work):
    def counts():
        groups = [group for group in distributed_c10d._world.pg_map if group.size() > 1]
        return {(group.group_desc, group.group_name): group._get_sequence_number_for_group() for group in groups}

    before = counts()
    work()
    return {name for name, count in counts().items() if count != before.get(name)}


def unopened_groups(config):
    trainer = Trainer(config)
    opened = groups_used_by(trainer.open_communicators)
    used = groups_used_by(lambda: (train_rollout(trainer, config, random_sequences()), list(trainer.named_weights())))
    assert len(used) > 2
    return used - opened


@pytest.mark.parametrize(
    ("family", "options", "layout"),
    [
        ("qwen3_5_moe", {}, {"tp": 2, "cp": 2, "ep": 2}),
        ("llama", {"tie_word_embeddings": True}, {"pp": 2, "dp": 2}),
    ],
)
def test_no_group_is_first_used_by_a_step(tmp_path, family, options, layout):
    config = trainer_config(tiny_checkpoint(tmp_path, family, **options), *layout_flags(**layout), "--colocate")
    assert run_ranks(4, unopened_groups, config, timeout=120) == [set()] * 4
