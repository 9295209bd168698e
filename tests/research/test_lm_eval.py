"""lm-evaluation-harness's own command and metrics, on tasks in local files."""

import json
import subprocess
import sys

import pytest
from test_pretrained import FACTS, HARBOUR, STORY

MODEL = "pretrained=HuggingFaceTB/SmolLM2-135M-Instruct,dtype=float32"
_TASK = {"dataset_path": "json", "test_split": "test", "doc_to_text": "{{text}}"}
TASKS = {
    "recall": {
        "output_type": "generate_until",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text[:400]}}",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    records = [
        {"text": f"{fact} {STORY}{HARBOUR[: 100 * n]}\n{fact.split(' ' + answer)[0]}"}
        | {"answer": f" {answer}", "choices": [answer, "green"]}
        for n, (fact, _, answer) in enumerate(FACTS[:3])
    ]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    files = {"dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}}}
    for name, own in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **_TASK, **files, **own}))
    return folder


def run(tasks, model, arguments):
    out = tasks / f"{model}{len(arguments)}"
    command = [sys.executable, "-m", "kvx.lm_eval", "--model", model, "--device", "cpu"]
    command += ["--model_args", MODEL + arguments, "--tasks", ",".join(TASKS), "--batch_size", "2"]
    command += ["--include_path", tasks, "--log_samples", "--output_path", out]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        return done.stderr
    results = json.loads(next(out.rglob("results_*.json")).read_text())
    for name in TASKS:
        lines = next(out.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines()
        results[name] = [json.loads(line)["filtered_resps"] for line in lines]
    results["choice"] = [float(score) for each in results["choice"] for score, _ in each]
    results["rolling"] = [float(score) for (score,) in results["rolling"]]
    return results


@pytest.fixture(scope="module")
def standard(tasks):
    return run(tasks, "hf", "")


def test_16_bits_give_the_standard_caches_scores(tasks, standard):
    ours = run(tasks, "kvx", ",spec=f16,cache_dtype=f16")
    assert ours["recall"] == standard["recall"]
    assert all(len(text.split()) > 0 for (text,) in ours["recall"])
    for name in ("choice", "rolling"):
        assert ours[name] == pytest.approx(standard[name], rel=1e-3, abs=0.01)
    assert ours["results"]["choice"]["acc,none"] == standard["results"]["choice"]["acc,none"]
    assert "kvx.cache @f16" in ours["config"]["kvx_spec"]


def test_1_bit_does_not(tasks, standard):
    ours = run(tasks, "kvx", ",spec=kivi,bits=1,residual_length=32")
    assert ours["recall"] != standard["recall"]
    for name in ("choice", "rolling"):
        assert all(abs(a - b) > 0.02 for a, b in zip(ours[name], standard[name], strict=True))


def test_another_projects_name_for_a_setting_gets_kvxs(tasks):
    assert "did you mean bits=2?" in run(tasks, "kvx", ",nbits=2").splitlines()[-1]
