"""Time and memory of loading 1M prompts, as ratios to 100K. Each is the best of two fresh processes.

Usage: python benchmarks/prompt_loading.py
"""

import csv
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

from slimecp.data.prompts import PromptFile, load_prompts

SMALL, LARGE = 100_000, 1_000_000
REPEATS = 2


def rows(count: int) -> Iterator[dict[str, str]]:
    question = "A train leaves with {} people and some get off at each stop. How many are left at the end? " * 2
    return ({"input": question.format(row, row + 1), "label": str(row)} for row in range(count))


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(count))), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["input", "label"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".json":
            file.write(json.dumps(list(rows(count))))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def load(path: Path) -> tuple[float, float]:
    """CPU seconds, and the growth of peak resident memory in MiB."""
    before, started = psutil.Process().memory_info().rss, time.process_time()
    load_prompts(PromptFile("--prompt-data", str(path), label_key="label"), get_tokenizer=lambda: None)
    seconds = time.process_time() - started
    peak_kib = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return seconds, (peak_kib * 2**10 - before) / 2**20


def measure(path: Path, count: int) -> tuple[float, float]:
    write(path, count)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        return min(processes.map(load, [path] * REPEATS))


def main() -> None:
    print("| Format | 100K rows | 1M rows | Time ratio | Memory ratio |\n|---|---|---|---|---|")
    for suffix in ("jsonl", "json", "csv", "parquet"):
        with tempfile.TemporaryDirectory() as folder:
            small, large = (measure(Path(folder) / f"prompts.{suffix}", count) for count in (SMALL, LARGE))
        costs = " | ".join(f"{seconds:.2f} s, {mib:.0f} MiB" for seconds, mib in (small, large))
        print(f"| {suffix} | {costs} | {large[0] / small[0]:.1f} | {large[1] / small[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
