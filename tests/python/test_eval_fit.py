"""kvx-eval fit: its parts against plain computations, and the whole on a tiny model."""

import dataclasses
import itertools
import json
from argparse import Namespace

import numpy as np
import pytest
from evaluated import CONTEXT, kvx_eval, metrics, save_model
from families import FAMILIES, tiny
from todays_models import todays

import kvx
from kvx import _commands
from kvx.eval import _models, _text
from kvx.eval._measure import Bench
from kvx.eval._schemes import Scheme
from kvx.eval.fit import _allocation, _command, _layouts, _spec
from kvx.eval.fit._layouts import Layout
from kvx.eval.fit._search import Heads, Search
from kvx.eval.fit._sensitivity import Sensitivity


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("seed", range(20))
def test_the_allocation_is_near_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    sizes = np.sort(random.integers(4, 20, 6))
    losses = random.lognormal(0, 1.5, 5) * random.lognormal(0, 0.3, (6, 5)) / 1.4 ** sizes[:, None]
    sizes = sizes[:, None] * ([1, 1, 1, 1, 1] if seed % 2 else [1, 2, 1, 4, 1])
    budget, kinds = int(random.integers(sizes[0].sum(), sizes[-1].sum() + 1)), 1 + seed % 5
    every = np.array(list(itertools.product(range(6), repeat=5)))
    every = every[sizes[every, range(5)].sum(1) <= budget]
    few = every[[len(set(each)) <= kinds for each in every]]

    choice = _allocation.allocate(losses, sizes, budget, kinds)
    assert sizes[choice, range(5)].sum() <= budget
    assert len(set(choice)) <= kinds
    assert losses[choice, range(5)].sum() <= 1.2 * losses[few, range(5)].sum(1).min()
    exact = _allocation._knapsack(losses, sizes, budget)
    assert losses[exact, range(5)].sum() == pytest.approx(losses[every, range(5)].sum(1).min())


def test_the_search_spends_bits_where_they_matter():
    weights = np.array([[1, 1, 256, 1], [1, 1 / 16, 1, 1]])  # of keys and values, by layer
    asked = []

    def measure(layouts):
        asked.extend((side, each) for side in (0, 1) for each in layouts[side])
        return [[w / 4**each.bits for each in side] for side, w in zip(layouts, weights)]

    choices = Search([Heads(1, (64, 64))] * 4, 128, 3.5, kinds=4, context=512).run(measure)
    widths = [[layout.bits for layout in pair] for pair in choices["fitted"].layers]
    assert widths == [[3, 3], [3, 1], [7, 3], [3, 3]]
    assert choices["fitted"].losses.sum() < choices["uniform"].losses.sum() / 2
    assert all(layout.is_shipped for layout in choices["uniform-shipped"].layers[0])
    assert len(asked) == len(set(asked)) < 60


@pytest.mark.parametrize(("dim", "residual"), [(16, 0), (64, 128), (100, 48), (256, 96)])
def test_every_layout_is_valid_and_takes_the_bytes_counted(dim, residual, tmp_path):
    families = [each for side in (0, 1) for each in _layouts.families(side, 128)]
    layouts = [each for family in families for each in family.widths()]
    model = f"kvx.model layers {len(layouts)} q_heads 1 head_dim {dim}"
    spec = tmp_path / "spec.mlir"
    spec.write_text(_spec.write("all", dict(enumerate(zip(layouts, layouts))), residual, [model]))
    plan = json.loads(_commands.run("kvx-gen", str(spec), f"--plan=1x{3072 + residual}", "--json"))
    assert 8 * plan["page_bytes"] == 3072 * sum(
        sum(_spec.token_bits(layouts, side, dim, residual)) for side in (0, 1)
    )


@pytest.mark.parametrize(
    "family",
    [
        "gemma2",
        "gpt_oss",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("qwen3_5_text", "falcon_h1", "gemma4_text", "llama4_text")
        ),
    ],
)
def test_the_estimate_is_near_the_measured_divergence(family, folder, device, torch_device):
    """With windows, soft caps, sinks, and a residual that flushes among the scored tokens."""
    if family in FAMILIES:
        model = tiny(family, torch_device, vocab_size=256, sliding_window=40)
    else:
        longer = {"gemma4_text": "sliding_window", "llama4_text": "attention_chunk_size"}
        model = todays(family, torch_device, **({longer[family]: 80} if family in longer else {}))
    model.requires_grad_(False)
    subject = _models.Subject(family, model, _models.load(str(folder)).tokenizer)
    passages = _text.cut(subject, subject.encode(_text.builtin()[:512]), CONTEXT, 256)
    keys, values = Layout("ranged", 16, 1, bits=3), Layout("bell", 1, 0, "32", bits=4)
    library = Scheme.compile("f16", subject, "f16", device.id).library
    estimates = Sensitivity(subject, passages, library, device.id, 16).measure([[keys], [values]])

    spec = _spec.write(
        "both", dict.fromkeys(library.cached_layers, (keys, values)), 16, _spec.geometry(library)
    )
    compiled = kvx.compile(spec, target=device.target)
    assert compiled.cached_layers == library.cached_layers
    for index in library.cached_layers:
        assert dataclasses.replace(compiled.layer(index), exact_first=0) == library.layer(index)
    scheme = Scheme("both", subject, compiled, device.id)
    measured = Bench(subject, passages.workload(8)).measure("both", scheme.start).kl_divergence
    assert np.sum(estimates) == pytest.approx(measured, rel=0.25)


def test_the_fit_and_its_report_share_no_text(folder):
    subject = _models.load(str(folder))
    options = Namespace(context=CONTEXT, tokens=128, fit_tokens=512, residual_length=16, text=None)
    unseen, seen = _command._split(subject, "a" * 70 + "b" * 280, options, subject.new_run())
    assert set(subject.tokenizer.decode(unseen.ids.flatten())) == {"a"}
    assert set(subject.tokenizer.decode(seen.ids.flatten())) == {"b"}


@pytest.mark.full
@pytest.mark.parametrize("stride", [3, 1])
def test_a_fit_meets_its_budget_and_compiles_as_it_is(
    stride, folder, device, tmp_path, monkeypatch
):
    """Among every third family, which is quick, and among all."""
    families = _layouts.families
    monkeypatch.setattr(_layouts, "families", lambda *arguments: families(*arguments)[::stride])
    spec, flags = tmp_path / "new" / "spec.mlir", ["--model", folder, "--device", device.id]
    flags += ["--context", CONTEXT, "--tokens=256", "--fit-tokens=256", "--residual-length=16"]
    assert kvx_eval("fit", *flags, "--bits-per-value=3.3", "-o", spec, "--report", tmp_path) == 0

    rows = metrics(tmp_path)
    assert 3 < float(rows["fitted"]["bits_per_value"]) <= 3.3
    assert 0 < float(rows["fitted"]["kl_divergence"]) < float(rows["uniform"]["kl_divergence"])
    plan = json.loads(_commands.run("kvx-gen", str(spec), "--plan=1x1024", "--json"))
    assert 16 * plan["page_bytes"] / plan["bytes_f16"] == float(rows["fitted"]["bits_per_value"])
    assert kvx.compile(spec, target=device.target).layers == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bits-per-value=nan"], "'nan' is not a number from 1 to 16"),
        (["--bits-per-value=1.1"], "smallest scheme has 1.25"),
        (["--context=100"], "leaves nothing to quantize"),
        (["--text=short"], "short has 5 tokens"),
        (["-o", "."], "is a folder"),
        (["-o", "short/spec.mlir"], "cannot write short/spec.mlir"),
    ],
)
def test_bad_input_is_refused_before_the_work(flags, cause, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Sensitivity, "measure")
    (tmp_path / "short").write_text("short")
    assert kvx_eval("fit", "--model", folder, "--bits-per-value=3", "-o", "spec", *flags) in (1, 2)
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "spec").exists()
