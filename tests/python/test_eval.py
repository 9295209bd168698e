"""kvx-eval's comparison, on a tiny model."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from evaluated import CONTEXT, kvx_eval, metrics, save_model
from families import tiny

import kvx
from kvx.eval import _models, _probes, _text
from kvx.eval._measure import Bench
from kvx.eval._records import Row
from kvx.eval._schemes import Scheme

TWO_BITS = "kivi:residual_length=32"
WINDOW = "f16:policy=streaming:recent_tokens=12"
QUICK = ["--context", CONTEXT, "--passkeys=0", "--needles=0", "--sweep=none", "--greedy-tokens=0"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=256)


@pytest.fixture(scope="module")
def subject(folder, torch_device):
    return _models.load(str(folder), torch_device)


@pytest.fixture(scope="module")
def model(folder, device):
    return ["--model", folder, "--device", device.id]


@pytest.fixture(scope="module")
def output(model, tmp_path_factory):
    """Three passages, in batches of two and one."""
    output = tmp_path_factory.mktemp("output")
    flags = ["--preset", f"f16,{TWO_BITS},{WINDOW}", "--context", CONTEXT, "--tokens=96"]
    flags += ["--batch=2", "--greedy_tokens=8", "--sweep=32,64,9999"]
    assert kvx_eval(*model, *flags, "-o", output) == 0
    return output


def logged(output):
    return {row["scheme"]: row for row in json.loads((output / "log.json").read_text())["rows"]}


@pytest.mark.full
@pytest.mark.parametrize("family", ["deepseek_v3", "lfm2", "gemma4_text", "llama4_text"])
def test_todays_models_lose_nothing_in_16_bits(family, device, tmp_path):
    model = ["--model", save_model(tmp_path / "model", family), "--device", device.id]
    assert kvx_eval(*model, *QUICK, "--tokens=32", "--preset=f16", "-o", tmp_path / "out") == 0
    row = logged(tmp_path / "out")["f16"]
    assert row["kl_divergence"] < 1e-4
    assert row["layer_errors"]
    assert all(error < 1e-3 for layer in row["layer_errors"] for error in layer.values())


def test_quality_is_that_of_decoding_by_hand(output, subject, device):
    ids = torch.tensor(subject.encode(_text.builtin())[: 3 * CONTEXT]).view(3, CONTEXT)
    ids = ids.to(subject.model.device)
    cache = kvx.hf.Cache(subject.model, "kivi", residual_length=32, device=device)
    subject.model(ids[:, :31], past_key_values=cache)
    steps = [subject.model(ids[:, at : at + 1], past_key_values=cache) for at in range(31, 63)]
    ours = torch.cat([step.logits for step in steps], dim=1).log_softmax(-1)
    exact = subject.model(ids).logits[:, 31:63].log_softmax(-1)

    rows = metrics(output)
    assert list(rows) == ["standard", "f16", TWO_BITS, WINDOW]
    for name, log_probs in (("standard", exact), (TWO_BITS, ours)):
        wanted = {
            "scored_tokens": 96,
            "perplexity": (-log_probs.gather(2, ids[:, 32:, None])).mean().exp().item(),
            "kl_divergence": (exact.exp() * (exact - log_probs)).sum(-1).mean().item(),
            "top1_agreement": (exact.argmax(-1) == log_probs.argmax(-1)).float().mean().item(),
        }
        assert {key: float(rows[name][key]) for key in wanted} == pytest.approx(wanted, rel=1e-2)
    assert (
        float(rows["f16"]["kl_divergence"]) < 1e-4 < 1e-2 < float(rows[TWO_BITS]["kl_divergence"])
    )
    assert float(rows["f16"]["greedy_agreement"]) == 1 > float(rows[WINDOW]["greedy_agreement"])


@pytest.mark.parametrize(
    ("family", "preset"),
    [
        ("gemma2", "kivi"),
        ("gpt_oss", "kivi"),
        pytest.param("gemma2", "kvx", marks=pytest.mark.full),
    ],
)
def test_one_pass_scores_as_decoding_does(family, preset, subject, device, torch_device):
    """With a soft cap or sinks, with sides that flush at different times, and with a mean."""
    every = {"layer_types": ["full_attention"] * 2}
    model = tiny(family, torch_device, vocab_size=256, **every).requires_grad_(False)
    subject = _models.Subject(family, model, subject.tokenizer)
    passages = _text.cut(subject, subject.encode(_text.builtin()[:512]), 150, 150)
    overrides = {"bits": 2, "residual_length": {"kivi": 32, "kvx": 8}[preset], "exact_first": 1}
    scheme = Scheme.compile(preset, subject, preset, device.id, **overrides)
    stepped, at_once = (
        Bench(subject, passages.workload(8, at_once=at_once)).measure(preset, scheme.start)
        for at_once in (False, True)
    )
    assert (len(stepped.samples), len(at_once.samples)) == (75, 16)
    assert stepped.kl_divergence > 1e-4
    for figure in ("kl_divergence", "nll", "final_cache_bytes"):
        assert getattr(at_once, figure) == pytest.approx(getattr(stepped, figure), rel=1e-2)


def test_needles_are_asked_for_in_one_session_and_counted_apart(subject):
    text = _probes.haystack(subject, subject.encode("Hay. "), 600, 3)
    whole = text.ids + [token for question in text.questions for token in question.ids]
    assert len(whole) == 600
    for question in text.questions:
        assert text.ids[question.position :][: len(question.ids)] == question.ids
    forgotten = len(text.ids) + len(text.questions[0].ids) - 1

    class Knowing:
        seen = 0

        def feed(self, ids):
            assert ids[0].tolist() == whole[self.seen : self.seen + ids.shape[1]]
            self.seen += ids.shape[1]
            known = self.seen < len(whole) and self.seen != forgotten
            return torch.eye(256)[[whole[self.seen] if known else 0]]

    row = Row("knowing", "text")
    _probes.recall(row, Knowing, text)
    assert [needle["found"] for needle in row.details["needles"]] == [False, True, True]
    assert row.needle_recall == pytest.approx(2 / 3)
    assert _probes.haystack(subject, [1], 200, 3) is None


def test_bytes_count_scales_and_residuals(output):
    rows, token = logged(output), 2 * 2 * 2 * 32  # values of one token
    assert rows["standard"]["peak_cache_bytes"] == CONTEXT * token * 4
    assert rows[TWO_BITS]["bytes_f16"] == CONTEXT * token * 2
    assert rows[TWO_BITS]["bits_per_value"] == 3
    least = CONTEXT * token * 3 // 8 + 32 * token * 2
    assert least <= rows[TWO_BITS]["peak_cache_bytes"] < 1.1 * least
    swept = [(sample["context"], sample["cache_bytes"]) for sample in rows["standard"]["sweep"]]
    assert swept == [(length, length * token * 4) for length in (32, 64, 256)]


def test_the_log_has_errors_by_layer_and_the_tokens_kept(output):
    rows = logged(output)
    assert rows[WINDOW]["kept"] == [[1] * 4 + [0] * 48 + [1] * 12] * 2
    assert rows[TWO_BITS]["kept"] == [[1] * CONTEXT] * 2
    for name, low, high in (("f16", 0, 1e-3), (WINDOW, 0, 1e-3), (TWO_BITS, 0.2, 0.5)):
        errors = [error for layer in rows[name]["layer_errors"] for error in layer.values()]
        assert len(errors) == 4
        assert all(low < error < high for error in errors)
    assert (output / "dashboard.html").read_text().count('<svg viewBox="0 0 520 300"') == 6
    assert f"## {WINDOW}, text\n\n- Its KL" in (output / "failures.md").read_text()
    assert "too short for a passkey" in (output / "bottlenecks.md").read_text()


def test_a_run_announces_compiling_and_keeps_its_rows_if_stopped(
    model, tmp_path, tmp_path_factory, monkeypatch, capsys
):
    measure = Bench.measure

    def stop_at_the_second(bench, scheme, start):
        if scheme != "f16":
            os.kill(os.getpid(), signal.SIGTERM)
        return measure(bench, scheme, start)

    monkeypatch.setenv("KVX_CACHE_DIR", str(tmp_path_factory.mktemp("no libraries")))
    monkeypatch.setattr(Bench, "measure", stop_at_the_second)
    flags = [*QUICK, "--tokens=2", "--preset", f"f16,{TWO_BITS}"]
    assert kvx_eval(*model, *flags, "-o", tmp_path) == 130
    assert list(metrics(tmp_path)) == ["standard", "f16"]
    assert not json.loads((tmp_path / "log.json").read_text())["finished"]
    assert len(list(tmp_path.iterdir())) == 5
    said = capsys.readouterr().err
    assert "2 of 3: f16" in said
    assert "kvx: compiling f16 for " in said
    assert "kvx: compiling kivi for " in said


def test_a_scheme_that_fails_costs_only_its_row(model, tmp_path, monkeypatch):
    measure = Bench.measure

    def fail_at_the_first(bench, scheme, start):
        if scheme == "f16":
            raise kvx.OutOfMemoryError("the pool is full")
        return measure(bench, scheme, start)

    monkeypatch.setattr(Bench, "measure", fail_at_the_first)
    (tmp_path / "short.txt").write_text("A text of only thirty letters.")
    flags = [*QUICK, "--text", tmp_path / "short.txt", "--preset", f"f16,{TWO_BITS}"]
    assert kvx_eval(*model, *flags, "-o", tmp_path) == 1
    assert [row["error"] for row in metrics(tmp_path).values()] == ["", "the pool is full", ""]
    report = (tmp_path / "failures.md").read_text()
    assert "15 tokens are scored, in a context of 30" in report
    assert "never compressed" in report


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model=./absent"], "./absent does not exist"),
        (["--model=."], "cannot load the model ."),
        (["--preset=f16,kiwi"], "kivi"),
        (["--preset=kivi:bitz=2"], "'bitz=2' is not an override"),
        (["--preset=kivi", "--bits=9"], "kivi: "),
        (["--spec=absent.mlir"], "absent.mlir"),
        (["--text=absent.txt"], "cannot read absent.txt"),
        (["--text=empty"], "empty has 0 tokens"),
        (["--text=latin"], "latin is not text"),
        (["--tokens=0"], "--tokens"),
        (["--device=cuda:99"], "no device cuda:99"),
        (["--config=config.yaml"], "--model cannot go with --config"),
        (["--preset=f16", "-o", "empty"], "empty is not a folder"),
        (["--preset=f16", "-o", "empty/under"], "cannot write empty/under"),
    ],
)
def test_bad_input_is_named_and_nothing_written(flags, cause, model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty").touch()
    Path("latin").write_bytes("café au lait".encode("latin-1"))
    assert kvx_eval(*model, *QUICK, "-o", "out", *flags) in (1, 2)
    message = capsys.readouterr().err
    assert message.count("kvx-eval: error: ") == 1
    assert cause in message
    assert not Path("out").exists()


def test_a_missing_or_foreign_tokenizer_is_named(folder, tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    with pytest.raises(kvx.InvalidArgumentError, match="cannot load the model"):
        _models.load(str(tmp_path))
    for file in folder.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    with pytest.raises(kvx.InvalidArgumentError, match="its model has only 32"):
        _models.load(str(tmp_path)).encode("text")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "text").write_bytes("één\r\ntwee\0\n".encode(encoding))
    assert _text.read(tmp_path / "text") == "één\ntwee\n"


def test_json_lines_are_named_and_code_is_still_text(tmp_path):
    path = tmp_path / "text"
    for lines in (1, 3):
        path.write_bytes(('{"context": "a", "answers": []}\r\n' * lines).encode("utf-8-sig"))
        with pytest.raises(kvx.InvalidArgumentError, match=r"JSON Lines.*\(context, answers\)"):
            _text.read(path)
    path.write_text(code := '{"a": 1}\nis how JSON writes an object')
    assert _text.read(path) == code


@pytest.mark.parametrize(
    ("length", "shape", "stride"),
    [(9000, (8, 512), 512), (1912, (8, 512), 200), (800, (3, 512), 144), (100, (1, 100), 0)],
)
def test_no_token_is_scored_twice(length, shape, stride, subject):
    passages = _text.cut(subject, list(range(length)), 512, 1024)
    assert passages.ids.shape == shape
    assert passages.ids[:, 0].tolist() == [stride * index for index in range(shape[0])]
    scored = passages.workload(8).turns[-1].scored
    assert len(scored.unique()) == scored.numel()


def test_a_passkey_is_found_only_if_the_cache_holds_it(subject):
    class Copier:
        """Continues the first mention of a key among its last `window` tokens."""

        def __init__(self, window):
            self.window, self.text = window, ""

        def feed(self, ids):
            is_prompt = not self.text
            self.text += subject.tokenizer.decode(ids[0])
            held, asked = self.text[-self.window :], self.text[self.text.rfind("pass key is") :]
            held = held.replace("pass key is hidden", "")
            letter = "?" if is_prompt else (held + "?")[held.find(asked) + len(asked)]
            return torch.eye(256)[subject.encode(letter)]

    keys = _probes.passkeys(subject, 1000, 4)
    assert {len(key.ids) for key in keys} == {1000}
    for window, found in ((1000, [True] * 4), (700, [False, False, True, True])):
        row = Row("copier", "text")
        _probes.retrieve(row, lambda window=window: Copier(window), keys)
        assert [key["found"] for key in row.details["passkeys"]] == found
        assert row.passkey_accuracy == sum(found) / 4


def test_the_build_has_the_command():
    command = Path(os.environ["KVX_PREFIX"], "bin", "kvx-eval")
    assert subprocess.check_output([command, "--version"], text=True).split()[1] == kvx.__version__
