import json

from slimecp.cli import main


def test_json_output_keeps_labels_as_typed(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Quiz\nq;a\nwhat\u2028now;012\n", encoding="utf-16")
    assert (
        main(["data", "--prompt-data", str(tmp_path / "a.csv"), "--json", "--input-key", "q", "--label-key", "a"]) == 0
    )
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
        {"prompt": "what\u2028now", "label": "012"}
    ]


def test_the_summary_counts_rows(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"input": "abc"}\n{"input": [{"role": "user", "content": "a"}]}')
    assert main(["data", "--prompt-data", str(tmp_path / "a.jsonl")]) == 0
    assert "2 prompts (1 text, 1 message lists)\nCharacters: min 1, median 1, max 3" in capsys.readouterr().out


def test_a_mistake_exits_2_and_prints_no_rows(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    path.write_text('{"input": "a"}\n{"question": "b"}')
    assert main(["data", "--prompt-data", str(path), "--json"]) == 2
    output = capsys.readouterr()
    assert (output.out, f"{path}, row 2: there is no key 'input'" in output.err) == ("", True)
    assert main(["data", "--prompt-data", f"{path}@[:1]", "--apply-chat-template"]) == 2
    assert "--hf-checkpoint is required" in capsys.readouterr().err
