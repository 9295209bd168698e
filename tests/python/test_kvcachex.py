"""kvx-eval --config, from the file to the five outputs."""

import csv
import json
import pickle
import string
from pathlib import Path

import pytest
import tokenizers
import transformers
from families import tiny

from kvx.eval._cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "kvcachex.yaml"
OUTPUTS = [
    "results/metrics.csv",
    "results/experiment_logs.json",
    "analysis/bottleneck_report.md",
    "analysis/failure_cases.md",
    "dashboard/kvcachex_dashboard.html",
]
SMALL = {
    "model": {"name": "model", "max_new_tokens": 3},
    "workloads": {
        "long_context_targets": [200],
        "synthetic_prompt_tokens": 100,
        "streaming_chunk_tokens": 30,
        "multi_turn_turns": 3,
    },
    "benchmark": {"modes": ["kvcachex"], "warmup_runs": 0},
    "eviction": {"min_tokens_to_keep": 32, "recent_tokens_to_keep": 24, "decode_prune_margin": 0},
    "scheduler": {"max_cache_tokens": 96, "base_cache_tokens": 96, "min_cache_tokens": 48},
}


def save(folder, model):
    """With a tokenizer of single letters."""
    letters = {letter: index for index, letter in enumerate("? " + string.ascii_lowercase)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), tiny("llama", max_position_embeddings=256))


@pytest.fixture
def run(tmp_path, model_folder, capsys):
    """Runs SMALL with these sections changed, and gives the log, or else the error's message."""
    (tmp_path / "model").symlink_to(model_folder)

    def run(**changes):
        sections = {x: {**SMALL.get(x, {}), **changes.get(x, {})} for x in {*SMALL, *changes}}
        (tmp_path / "config.yaml").write_text(json.dumps(sections))
        if main(["--config", str(tmp_path / "config.yaml"), "-o", str(tmp_path / "out")]):
            return capsys.readouterr().err.splitlines()[-1]
        return json.loads((tmp_path / "out" / OUTPUTS[1]).read_text())

    return run


def compressed(log):
    return {row["workload"]: row for row in log["rows"] if row["scheme"] == "kvcachex"}


def noticed(log, words):
    return any(words in notice for notice in log["notices"])


def metrics(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return {(row["workload"], row["scheme"]): row for row in csv.DictReader(file)}


@pytest.mark.full
def test_the_example_runs_on_distilgpt2(tmp_path, capsys):
    assert main(["--config", str(EXAMPLE), "-o", str(tmp_path)]) == 0
    assert all((tmp_path / name).stat().st_size > 100 for name in OUTPUTS)
    assert "the built-in prompts are used" in capsys.readouterr().err
    hint = json.loads((tmp_path / "models/token_importance_model.json").read_text())
    assert hint["weights"]["attention"] > 0

    rows = metrics(tmp_path)
    workloads = ["long_context_448", "streaming_64", "multi_turn_64"]
    assert list(rows) == [(x, y) for x in workloads for y in ("standard", "no_cache", "kvcachex")]
    for workload in workloads:
        standard, none, ours = (rows[workload, x] for x in ("standard", "no_cache", "kvcachex"))
        assert float(none["perplexity"]) == pytest.approx(float(standard["perplexity"]), rel=1e-3)
        assert (none["peak_cache_bytes"], none["greedy_agreement"]) == ("0", "1")
        assert 0 < float(ours["kl_divergence"]) < 0.5
    standard, ours = (rows[workloads[0], x] for x in ("standard", "kvcachex"))
    assert int(ours["final_cache_bytes"]) < 0.4 * int(standard["final_cache_bytes"])


@pytest.mark.full
def test_the_shipped_values_hold_60_percent_less_than_the_standard_cache(tmp_path):
    (tmp_path / "config.yaml").touch()
    assert main(["--config", str(tmp_path / "config.yaml"), "-o", str(tmp_path)]) == 0
    rows = metrics(tmp_path)
    standard, ours = (rows["long_context_1000", x] for x in ("standard", "kvcachex"))
    assert len(rows) == 9
    assert int(ours["final_cache_bytes"]) <= 0.4 * int(standard["final_cache_bytes"])


@pytest.mark.full
def test_a_memory_limit_shrinks_the_budget_and_is_reported(run, tmp_path):
    log = run(
        edge={"max_memory_bytes": 1 << 20},
        eviction={"train_if_missing": False},
        workloads={"long_context_targets": [200, 4096, 8192], "streaming_steps": 3},
        benchmark={"repetitions": 2},
        monitor={"accuracy_warning_nll": 0.001},
    )
    rows = compressed(log)
    assert list(rows) == ["long_context_200", "long_context_253", "streaming_100", "multi_turn_100"]
    live = {
        name: [x["live_tokens"] for x in row["details"]["repetitions"]]
        for name, row in rows.items()
    }
    assert live["long_context_200"] == [[96, 76, 60, 48]] * 2
    assert live["streaming_100"] == [[40, 70, 60, 48, 48, 48]] * 2
    assert live["multi_turn_100"] == [[33, 66, 60, 48, 48, 48]] * 2
    assert noticed(log, "long_context_targets is capped at 253")
    failures = (tmp_path / "out" / OUTPUTS[3]).read_text().replace("\\", "")
    assert "over edge.max_memory_bytes" in failures
    assert "above 0.001" in failures


@pytest.mark.parametrize(
    "compression",
    [
        {"method": "hybrid", "min_seq_for_clustering": 90},
        {"quantization_bits": 4, "asymmetric_kv_quantization": True, "segment_tail_tokens": 0},
        *(
            pytest.param(compression, marks=pytest.mark.full)
            for compression in (
                {"method": "low_rank", "min_seq_for_low_rank": 90},
                {"method": "clustering", "min_seq_for_clustering": 90},
                {"quantization_bits": 4},
                {"asymmetric_kv_quantization": True, "segmented_prefix_enabled": False},
                {
                    "asymmetric_kv_quantization": True,
                    "key_quantization_scheme": "affine_per_token",
                    "value_quantization_scheme": "affine_per_channel",
                },
            )
        ),
    ],
    ids=str,
)
def test_each_method_changes_what_is_held(compression, run):
    log = run(compression=compression, eviction={"enabled": False})
    row = compressed(log)["long_context_200"]
    least = 0.05 if "method" in compression or "quantization_bits" in compression else 0.002
    assert all(least < side < 20 * least for x in row["layer_errors"] for side in x.values())
    assert row["details"]["repetitions"][0]["rebuilds"] >= ("method" in compression)
    assert noticed(log, "no effect, as eviction.enabled is false: ")


def test_a_pickle_is_never_opened_and_a_json_hint_is(run, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    (tmp_path / "hint.pkl").write_bytes(pickle.dumps(Trap()))
    fixed = {"scheduler": {"adaptive_window": False}}
    eviction = {"semantic_model_path": "hint.pkl", "semantic_weight": 0.35}
    trained = run(eviction=eviction, **fixed)
    assert noticed(trained, "hint.pkl is not opened")
    assert not (tmp_path / "sprung").exists()

    eviction["train_if_missing"] = False
    without = run(eviction=eviction, **fixed)
    assert noticed(without, "attention is the hint")
    (tmp_path / "out/hint.json").rename(tmp_path / "hint.json")
    loaded = run(eviction=eviction, **fixed)
    kept = [[row["kept"] for row in log["rows"]] for log in (trained, loaded, without)]
    assert kept[0] == kept[1] != kept[2]

    (tmp_path / "hint.json").write_text('{"version": 1, "bias": NaN}')
    assert "hint.json has no number up to 1e12 for bias" in run(eviction=eviction)


def test_the_prompts_file_gives_the_text(run, tmp_path):
    def texts(prompts):
        (tmp_path / "prompts.json").write_text(json.dumps(prompts), encoding="utf-8-sig")
        log = run(workloads={"benchmark_prompts_path": "prompts.json"}, benchmark={"modes": []})
        return log if isinstance(log, str) else (log, [row["nll"] for row in log["rows"]])

    _, builtin = texts([])
    log, own = texts([{"category": "streaming", "text": "rain again", "id": 1}, None])
    assert [x == y for x, y in zip(own, builtin)] == [True, False, True]
    assert noticed(log, "has no long_context or conversation")
    assert "prompts.json has no category and text in item 1" in texts(["rain"])
    assert "prompts.json is not a list" in texts({})


def test_what_is_switched_off_is_left_out(run):
    off = {"modes": ["no_cache"], "teacher_forced_accuracy": False, "greedy_similarity": False}
    log = run(benchmark=off, runtime={"dtype": "bfloat16", "sede": 1})
    assert [row["scheme"] for row in log["rows"]] == ["standard", "no_cache"] * 3
    assert {row[x] for row in log["rows"] for x in ("perplexity", "greedy_agreement")} == {None}
    assert log["dtype"] == "bfloat16"
    assert noticed(log, "did you mean runtime.seed?")


def test_outputs_stay_under_the_folder(run, tmp_path):
    outputs = {"metrics_csv": "../up.csv", "dashboard_html": str(tmp_path / "page.html")}
    log = run(outputs=outputs, benchmark={"modes": []})
    assert {path.name for path in tmp_path.iterdir()} == {"config.yaml", "model", "out"}
    assert metrics(tmp_path / "out") and (tmp_path / "out/up.csv").exists()
    assert noticed(log, "outputs.dashboard_html is /")


def test_an_earlier_runs_file_is_kept_and_named(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/metrics.csv").write_text("earlier")
    assert noticed(run(benchmark={"modes": []}), "metrics.csv is not a link to")
    assert (tmp_path / "out/metrics.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compression": {"quantization_bits": 5}}, "compression.quantization_bits is 5, but"),
        ({"outputs": {"metrics_csv": ".."}}, "outputs.metrics_csv is .., but must name a file"),
        ({"outputs": {"failure_report": "results"}}, "collides with outputs.metrics_csv"),
        ({"model": {"max_new_tokens": 256}}, "model.max_new_tokens is 256, which leaves no prompt"),
        ({"model": {"name": "./missing"}}, "model.name: "),
        ({"model": {"name": "./missing", "attention_implementation": "a/b"}}, "is never run"),
        ({"runtime": {"device": "abacus"}}, "runtime.device: "),
    ],
)
def test_bad_settings_are_named_and_nothing_is_written(changes, message, run, tmp_path):
    assert message in run(**changes)
    assert not (tmp_path / "out").exists()


def test_a_sliding_window_is_refused_for_clustering(run, tmp_path):
    model = {"name": str(save(tmp_path / "mistral", tiny("mistral")))}
    assert "layer 0 sees 8 of" in run(model=model, compression={"method": "clustering"})
