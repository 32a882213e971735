import sys

from harness.jobs import GAP, run, series


def test_the_quickstart_learns_its_task(tmp_path):
    folder = tmp_path / "runs/quickstart"
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text('{"eval/held_out": 1.0}\n')  # an earlier run's

    output = run(tmp_path, sys.executable, "-m", "slimecp", "quickstart")

    scores, gaps = (series(folder / "metrics.jsonl", name) for name in ("eval/held_out", GAP))
    assert scores[0] <= 0.3
    assert scores[-1] >= 0.8
    assert len(gaps) == len(series(folder / "metrics.jsonl", "train/step"))
    assert max(gaps) <= 1e-3
    for name in ("health/engine_restarts", "health/router_restarts"):
        assert set(series(folder / "metrics.jsonl", name)) == {0}
    assert "groups dropped" in output
    assert "WARNING" not in output
    assert "eval/held_out" in (folder / "report.html").read_text()
