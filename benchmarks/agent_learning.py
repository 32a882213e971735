"""A live job on real SGLang, in which a tiny hybrid learns through OpenAI's client which tool call to make.

    python -m benchmarks.agent_learning [--rollouts 24]

`harness/lookup_task.py` has the task. Exits with 1 unless the reward rises from chance to 0.9, every sampled token is
trained on, and engine and trainer agree on the log-probs within 1e-3.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.tables import table
from harness import lookup_task
from harness.jobs import GAP, TRAIN, run, series


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=24)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lookup_task.write_inputs(folder)
        run(folder, *TRAIN, *lookup_task.FLAGS.split(), "--rollout-batch-size", 8, "--num-rollout", options.rollouts)
        names = "rollout/raw_reward", GAP, "rollout/trained_token_share", "rollout/samples_per_episode"
        rewards, gaps, shares, samples = (series(folder / "metrics.jsonl", name) for name in names)
    last = statistics.mean(rewards[-3:])
    print("Rewards:", *(f"{reward:.2f}" for reward in rewards))
    figures = {"First reward": rewards[0], "Last three": last, "Largest log-prob gap": max(gaps)}
    print(table([figures | {"Least share trained": min(shares), "Most samples an episode": max(samples)}]))
    sys.exit(not (rewards[0] < 0.35 and last >= 0.9 and max(gaps) < 1e-3 and min(shares) == 1))


if __name__ == "__main__":
    main()
