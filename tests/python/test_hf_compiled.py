"""kvx.hf under torch.compile."""

import functools

import pytest
import torch
import transformers
from families import BOUNDS, difference, generate, prompt, second_turn, tiny
from recorded_graph import RecordedGraph
from test_hf_attention import SHAPE, with_huge_values
from todays_models import todays

import kvx
from kvx.hf import _capture

BOUND = BOUNDS[torch.float32]


@pytest.fixture(autouse=True)
def graphs(torch_device, monkeypatch):
    """As on a GPU, kvx then offers a graph of its own, since a wrapper hides the compiling."""
    if torch_device == "cpu":
        monkeypatch.setattr(_capture, "CudaGraph", RecordedGraph)


def compiled(model, **options):
    """Compiles the passes that are given a kvx cache."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    eager, fast = model.forward, torch.compile(model.forward, fullgraph=True, **options)

    @functools.wraps(eager)
    def forward(**inputs):
        is_ours = any(isinstance(value, kvx.hf.Cache) for value in inputs.values())
        return (fast if is_ours else eager)(**inputs)

    model.forward = forward
    return model


def padded_batch(model, past):
    generate(model, past, prompt(model, 12, 7), 12)


def check_requests(model, device, count):
    """Each has a new cache, which is made while the one before is still alive."""
    for _ in range(count):
        cache = kvx.hf.Cache(model, "f16", device=device)
        assert difference(model, padded_batch, cache) < BOUND
        yield cache


def test_requests_share_a_prompts_graph_and_a_steps(device, torch_device):
    model = compiled(tiny("llama", torch_device), backend="aot_eager")
    numbers = set()
    for cache in check_requests(model, device, 3):
        numbers.add(cache._batch.caches[0]._number)
        assert cache.stats()[0].eager_reason == "the model is under torch.compile"
        del cache
    assert len(numbers) == 1
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 2


def test_requests_share_their_cuda_graphs(device, gpu):
    def recorded(nodes):
        return sum(1 + sum(map(recorded, node.children.values())) for node in nodes)

    model = compiled(tiny("llama", gpu), mode="reduce-overhead")
    counts = []
    for cache in check_requests(model, device, 6):
        manager = torch._inductor.cudagraph_trees.get_manager(device._place[1], False)
        counts.append(recorded(manager.get_roots()))
        del cache
    assert counts[1:] == [2] * 5  # a prompt is recorded when it comes for the second time
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_opt_keeps_its_scale_with_a_library_of_another(device, torch_device):
    model = compiled(tiny("opt", torch_device), backend="eager")
    library = kvx.compile("f16", target=device.target, **{**SHAPE, "kv_heads": 4})
    assert difference(model, padded_batch, kvx.hf.Cache(model, library, device=device)) < BOUND


@pytest.mark.full
@pytest.mark.parametrize("family", ["opt", "gemma2"])
def test_a_second_turn(family, device, torch_device):
    model = compiled(tiny(family, torch_device), backend="eager")
    assert difference(model, second_turn, kvx.hf.Cache(model, "f16", device=device)) < BOUND


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma4_text", "lfm2", "deepseek_v3"])
def test_a_shared_cache_a_hybrid_and_a_latent(family, device, torch_device):
    model = compiled(todays(family, torch_device), backend="eager")
    cache, standard = (
        kvx.hf.Cache(model, "f16", device=device),
        transformers.DynamicCache(config=model.config),
    )
    assert difference(model, padded_batch, cache, standard) < BOUND


def test_a_value_past_f16_is_still_an_error(device, torch_device):
    model = compiled(with_huge_values(tiny("llama", torch_device)), backend="eager")
    with pytest.raises(kvx.InvalidArgumentError, match="past 65504"):
        padded_batch(model, kvx.hf.Cache(model, "f16", device=device))
