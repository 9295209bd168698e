"""Decode steps that are replayed. Without a GPU, a recording stands in for the CUDA graph."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import transformers
from families import FAMILIES, generate, prompt, tiny
from recorded_graph import RecordedGraph
from todays_models import todays
from transformers import LogitsProcessorList, StoppingCriteriaList

import kvx
from kvx.hf import _capture, _graphs, _hooks


@pytest.fixture(autouse=True)
def graphs(torch_device, monkeypatch):
    if torch_device == "cpu":
        monkeypatch.setattr(_capture, "CudaGraph", RecordedGraph)


@pytest.fixture
def model(torch_device):
    return tiny("llama", torch_device)


def stats_of_same_run(model, device, scenario, spec="f16", **overrides):
    """Runs with graphs and without, and requires the same logits, bit for bit."""
    runs = []
    for graphs in (False, True):
        cache = kvx.hf.Cache(model, spec, device=device, cuda_graphs=graphs, **overrides)
        logits = []
        torch.manual_seed(0)
        with model.register_forward_hook(lambda *call, seen=logits: seen.append(call[2].logits)):
            scenario(cache)
        runs.append(logits)
    assert len(runs[0]) == len(runs[1]) > 4
    assert all(torch.equal(*pair) for pair in zip(*runs))
    return cache.stats()[0]


def decoding(model, *lengths, tokens=10, **options):
    return lambda cache: generate(model, cache, prompt(model, *lengths), tokens, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "repetition_penalty": 1.3}, {"num_beams": 3}],
    ids=["greedy", "sampling", "beams"],
)
def test_padded_rows_get_the_eager_logits(model, device, options):
    stats = stats_of_same_run(model, device, decoding(model, 12, 5, **options))
    assert stats.replayed_steps >= 5
    assert stats.eager_reason is None


@pytest.mark.parametrize("policy", ["none", "h2o"])
def test_a_graph_outlasts_flushes_and_evictions(model, device, policy):
    budget = {"heavy_tokens": 20, "recent_tokens": 20} if policy == "h2o" else {}
    scenario = decoding(model, 50, tokens=40)
    stats = stats_of_same_run(
        model, device, scenario, "kivi", residual_length=32, policy=policy, **budget
    )
    assert stats.replayed_steps >= 30


def test_processors_streamers_and_stopping_see_every_step(model, device):
    streamed = []

    class Streamer:
        put = streamed.append

        def end(self):
            pass

    def scenario(cache):
        streamed.clear()
        generate(
            model,
            cache,
            prompt(model, 12),
            30,
            streamer=Streamer(),
            logits_processor=LogitsProcessorList([lambda ids, scores: scores.roll(1, -1)]),
            stopping_criteria=StoppingCriteriaList([lambda ids, scores: (ids >= 0).sum(1) >= 21]),
            output_hidden_states=True,
            return_dict_in_generate=True,
        )

    assert stats_of_same_run(model, device, scenario).replayed_steps > 0
    assert len(streamed) == 1 + 9


def test_a_later_turn_chooses_its_own_kernels_and_then_replays(model, device, monkeypatch):
    # A cache that an earlier test compiled would pass on its pool, which PyTorch's graphs pin.
    gc.collect()
    monkeypatch.setattr("kvx.torch._cache._spare_cores", [])

    def scenario(cache):
        text = generate(model, cache, prompt(model, 12), 8)
        longer = torch.cat([text, prompt(model, 40, seed=1)["input_ids"]], dim=1)
        generate(model, cache, {"input_ids": longer, "attention_mask": torch.ones_like(longer)}, 8)

    stats = stats_of_same_run(model, device, scenario)
    assert stats.replayed_steps >= 8
    assert "pinned" not in stats.schedule_reason


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_replays_or_says_why_not(family, device, torch_device):
    model = tiny(family, torch_device)
    stats = stats_of_same_run(model, device, decoding(model, 12, 5))
    assert (stats.replayed_steps > 0) != (stats.eager_reason is not None)
    eager = ["mixtral", "gpt_oss", "opt"]
    if torch_device == "cpu" and transformers.__version__.startswith("4."):
        eager.append("gemma2")  # which makes a number on the host, here also the device
    assert stats.replayed_steps > 0 or family in eager


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        *(
            pytest.param(x, marks=pytest.mark.full)
            for x in ("falcon_h1", "gemma4_text", "llama4_text", "deepseek_v3")
        ),
    ],
)
def test_todays_models_keep_their_states(family, device, torch_device):
    model = todays(family, torch_device)
    stats = stats_of_same_run(model, device, decoding(model, 12))
    assert stats.replayed_steps > 0 or family in ("llama4_text", "deepseek_v3")
    stats_of_same_run(model, device, decoding(model, 12, num_beams=2))


class Branching(torch.nn.Module):
    def forward(self, states):
        return states * 2 if states.sum() > 0 else states


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = iter(range(1000))

    def forward(self, states):
        return states * (1 + next(self.calls) % 10 / 64)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Branching, "between the host and the GPU"), (Counting, "other work at each length")],
)
def test_a_step_that_a_graph_would_get_wrong_runs_eagerly(model, device, kind, reason):
    kvx.hf.Cache(model, "f16", device=device)

    def scenario(cache):
        model.model.layers[0].mlp.act_fn = kind().eval()
        decoding(model, 12)(cache)

    stats = stats_of_same_run(model, device, scenario)
    assert stats.replayed_steps == 0
    assert reason in stats.eager_reason


def test_a_model_that_changes_between_steps_is_not_replayed_as_it_was(model, device):
    mlp = model.model.layers[0].mlp
    original = mlp.down_proj.weight.data
    changes = [
        lambda: setattr(mlp.down_proj.weight, "data", original * 2),
        lambda: mlp.register_forward_hook(lambda module, args, out: out * 0),
    ]

    def scenario(cache):
        mlp.down_proj.weight.data = original
        mlp._forward_hooks.clear()
        text = generate(model, cache, prompt(model, 12), 8)
        for change in changes:
            change()
            text = generate(
                model, cache, {"input_ids": text, "attention_mask": torch.ones_like(text)}, 7
            )

    stats = stats_of_same_run(model, device, scenario)
    assert stats.replayed_steps > 0
    assert "forward hook" in stats.eager_reason


def test_stats_give_the_reason_for_a_step_by_hand(model, device):
    cache, ids = kvx.hf.Cache(model, "f16", device=device), prompt(model, 1)["input_ids"]
    model(ids, past_key_values=cache)
    model(ids, past_key_values=cache)
    assert "gradients" in cache.stats()[0].eager_reason
    with torch.no_grad():
        model(ids, past_key_values=cache)
    assert "position_ids" in cache.stats()[0].eager_reason


def test_a_failed_capture_leaves_the_step_to_run_eagerly(model, device, monkeypatch):
    capture = _capture.CudaGraph.capture

    def failing(graph, run):
        def spoiled():
            run()
            torch.zeros(1, device=model.device).item()  # which CUDA refuses in a capture
            raise RuntimeError("operation not permitted when stream is capturing")

        return capture(graph, spoiled)

    monkeypatch.setattr(_capture.CudaGraph, "capture", failing)
    stats = stats_of_same_run(model, device, decoding(model, 12, do_sample=True))
    assert "capturing the step failed" in stats.eager_reason


def test_a_capture_that_finds_no_memory_is_tried_again(model, device, monkeypatch):
    capture, errors = _capture.CudaGraph.capture, [torch.OutOfMemoryError("out of memory")]

    def short_once(graph, run):
        if errors:
            raise errors.pop()
        return capture(graph, run)

    monkeypatch.setattr(_capture.CudaGraph, "capture", short_once)
    assert stats_of_same_run(model, device, decoding(model, 12)).replayed_steps > 0
    assert not errors


def test_no_capture_begins_while_another_thread_may_sample(model, device, monkeypatch):
    monkeypatch.setattr(_capture, "_SAMPLING_SECONDS", 1e6)
    sampling, done = threading.Event(), threading.Event()

    def slow(ids, scores):
        sampling.set()
        done.wait()
        return scores

    cache = kvx.hf.Cache(model, "f16", device=device)
    arguments = (model, cache, prompt(model, 5), 1)
    options = {"logits_processor": LogitsProcessorList([slow])}
    other = threading.Thread(target=generate, args=arguments, kwargs=options)
    other.start()
    try:
        assert sampling.wait(600)
        stats = stats_of_same_run(model, device, decoding(model, 12))
    finally:
        done.set()
        other.join()
    assert "another thread" in stats.eager_reason
    assert stats_of_same_run(model, device, decoding(model, 12)).replayed_steps > 0


def test_a_wrapper_on_the_decoder_outdates_its_graphs(model, device):
    decoder = model.model

    def doubled(*args, **kwargs):
        output = type(decoder).forward(decoder, *args, **kwargs)
        output.last_hidden_state = output.last_hidden_state * 2
        return output

    def scenario(cache):
        text = generate(model, cache, prompt(model, 12), 8)
        for change in (
            lambda: setattr(decoder, "forward", doubled),
            lambda: delattr(decoder, "forward"),
        ):
            change()
            inputs = {"input_ids": text, "attention_mask": torch.ones_like(text)}
            text = generate(model, cache, inputs, 8)

    assert stats_of_same_run(model, device, scenario).eager_reason is None


def test_a_list_that_changes_in_place_is_a_change(model):
    model.model.norm.merged = []
    snapshot = _capture.Snapshot(model.model)
    assert snapshot.still_holds()
    model.model.norm.merged.append("default")
    assert not snapshot.still_holds()


def test_a_hook_that_knows_the_model_does_not_keep_it(device, torch_device):
    model = tiny("llama", torch_device)
    with model.model.norm.register_forward_hook(lambda *call, known=model: None):
        generate(model, kvx.hf.Cache(model, "f16", device=device), prompt(model, 5), 3)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_an_attached_model_replays_from_a_later_calls_first_step(model, device):
    attachment = kvx.hf.attach(model, "f16", device=device)
    texts = [model.generate(**prompt(model, 12), max_new_tokens=9) for _ in range(2)]
    assert torch.equal(*texts)
    assert attachment.stats()[0].replayed_steps == 8


def test_graphs_are_bounded_and_go_with_the_model(device, torch_device):
    model = tiny("llama", torch_device)
    kvx.hf.attach(model, "f16", device=device)
    for rows in range(1, _graphs.MOST_GRAPHS + 3):
        model.generate(**prompt(model, *[4] * rows), max_new_tokens=6)
    known = weakref.ref(vars(model.model)[_hooks.GRAPHS])
    assert len(known()) == _graphs.MOST_GRAPHS
    assert b"kvx" not in pickle.dumps(model)
    assert "generate" not in vars(copy.deepcopy(model))
    del model
    gc.collect()
    assert known() is None
