"""The custom ops, and PyTorch's streams, graphs and memory."""

import ctypes

import numpy as np
import pytest
import torch
from reference import BOUND, attention, error, feed, tokens

import kvx.torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture
def backend(torch_device):
    # Inductor would spend most of a minute in a C++ compiler on the CPU; see the test that does.
    return "aot_eager" if torch_device == "cpu" else "inductor"


def on(device, *arrays):
    return [torch.from_numpy(array).to(device) for array in arrays]


def check_compiled_decoding(library, device, torch_device, count, **options):
    """Two caches in turn go through one compiled function, and must give the eager bits."""

    def layers(cache, q, k, v):
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        first = cache.step(0, q * 2, k, v, lse=lse)
        return cache.step(1, first, k, v) * 2, lse

    compiled = torch.compile(layers, fullgraph=True, **options)
    for seed in range(2):
        q, k, v = on(torch_device, *tokens(count, seed))
        caches = [kvx.torch.Cache(library, device) for _ in range(2)]
        sequences = [cache.sequence() for cache in caches]
        for token in zip(q.split(1), k.split(1), v.split(1)):
            results = []
            for function, cache, sequence in zip((layers, compiled), caches, sequences):
                cache.plan([sequence])
                results.append(function(cache, *(x.clone() for x in token)))
            torch.testing.assert_close(*results, rtol=0, atol=0)
        assert (sequences[0].read(1).values == sequences[1].read(1).values).all()


def test_steps_compile_with_no_graph_break(kivi, device, torch_device, backend):
    check_compiled_decoding(kivi, device, torch_device, 36, backend=backend)


@pytest.mark.full
def test_steps_compile_with_inductor(kivi, device, torch_device):
    check_compiled_decoding(kivi, device, torch_device, 3)


def test_unused_and_repeated_steps_are_kept_in_order(exact, device, torch_device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def steps(cache, q, k, v):
        cache.append(0, k[:1], v[:1])
        cache.step(0, q[1:2], k[1:2], v[1:2])
        cache.step(0, q[1:2], k[1:2], v[1:2])
        return cache.step(0, q[2:], k[2:], v[2:])

    cache = kvx.torch.Cache(exact, device, layers=range(1))
    sequence = cache.sequence()
    q, k, v = tokens(3)
    cache.plan([sequence], steps=4)
    out = steps(cache, *on(torch_device, q, k, v))
    order = [0, 1, 1, 2]
    assert error(out.cpu().numpy(), attention(q[2:], k[order], v[order])[0]) < BOUND
    assert (sequence.read().keys.swapaxes(0, 1) == k[order]).all()


def test_attending_stores_nothing(exact, device, torch_device, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def layers(cache, q, k, v):
        return cache.attend(0, -q, k, v), cache.step(0, q, k, v)

    cache = kvx.torch.Cache(exact, device, layers=range(1))
    sequence = cache.sequence()
    q, k, v = tokens(7)
    for part in (slice(0, 4), slice(4, 7)):
        cache.plan([sequence], tokens=part.stop - part.start)
        outs = layers(cache, *on(torch_device, q[part], k[part], v[part]))
    for out, queries in zip(outs, (-q, q)):
        assert error(out.cpu().numpy(), attention(queries[4:], k, v)[0]) < BOUND
    assert (sequence.read().keys.swapaxes(0, 1) == k).all()


def test_a_compiled_cache_leaves_its_number_to_the_next_and_frees_its_pool(
    exact, device, torch_device, backend
):
    step = torch.compile(lambda cache, *qkv: cache.step(0, *qkv), fullgraph=True, backend=backend)
    numbers, reserved = set(), []
    for seed in range(3):
        cache = kvx.torch.Cache(exact, device, layers=range(1), max_drop=5)
        sequence = cache.sequence()
        reserved.append(cache.stats().reserved_bytes)
        q, k, v = tokens(20_000, seed)
        cache.plan([sequence], len(k) - 1, append_only=True)
        cache.append(0, k[:-1], v[:-1])
        cache.plan([sequence])
        out = step(cache, *on(torch_device, q[-1:], k[-1:], v[-1:]))
        assert error(out.cpu().numpy(), attention(q[-1:], k, v)[0]) < BOUND
        numbers.add(cache._number)
        page_bytes = cache.stats().page_bytes
        del sequence
    assert len(numbers) == 1
    assert max(reserved) < reserved[0] + page_bytes / 2

    cache.release()
    successor = kvx.torch.Cache(exact, device, layers=range(1), max_drop=5)
    successor.plan([successor.sequence()])
    with pytest.raises(kvx.InvalidStateError, match="released"):
        step(cache, *on(torch_device, q[-1:], k[-1:], v[-1:]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_is_refused(exact, device, torch_device, backend, compiled):
    def loss(q, k, v):
        return cache.step(0, q, k, v).float().sum() + k.sum()

    cache = kvx.torch.Cache(exact, device)
    q, k, v = on(torch_device, *tokens(2))
    cache.plan([sequence := cache.sequence()], 2)
    function = torch.compile(loss, fullgraph=True, backend=backend) if compiled else loss
    result = function(q, k.requires_grad_(), v)
    assert sequence.length == 2
    with pytest.raises(kvx.UnsupportedError, match="no gradient"):
        result.backward()


def test_a_tensor_with_no_memory_is_named(exact, device):
    cache = kvx.Cache(exact, device)
    with pytest.raises(kvx.InvalidArgumentError, match="q is on meta"):
        feed(cache, cache.sequence(), *on("meta", *tokens(2)))


def test_the_compilers_cuda_graphs_take_the_step(kivi, device, gpu):
    counters = torch._dynamo.utils.counters
    counters.clear()
    check_compiled_decoding(kivi, device, gpu, 80, mode="reduce-overhead")
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert torch._inductor.cudagraph_trees.get_manager(device._place[1], False).roots


def test_a_captured_step_replays_across_flushes(kivi, device, gpu):
    q, k, v = on(gpu, *tokens(150))
    eager, captured = (kvx.torch.Cache(kivi, device, layers=range(1)) for _ in range(2))
    first, second = eager.sequence(), captured.sequence()
    inputs = [x[:1].clone() for x in (q, k, v)]
    graph = torch.cuda.CUDAGraph()
    captured.plan([second])
    with torch.cuda.graph(graph):
        out = captured.step(0, *inputs)
    for index, token in enumerate(zip(q.split(1), k.split(1), v.split(1))):
        if index:
            captured.plan([second])
        for static, new in zip(inputs, token):
            static.copy_(new)
        graph.replay()
        assert error(out.cpu().numpy(), feed(eager, first, *token).cpu().numpy()) < BOUND


def test_work_follows_the_current_stream_with_no_copy(exact, device, gpu, monkeypatch):
    monkeypatch.delattr(kvx.DeviceArray, "_upload")
    cache = kvx.Cache(exact, device)
    arrays = tokens(50)
    sources = on(gpu, *arrays)
    feed(cache, cache.sequence(), *sources)  # so that nothing below waits to allocate
    inputs = [torch.zeros_like(x) for x in sources]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert device.current_stream() == stream.cuda_stream
        torch.cuda._sleep(200_000_000)  # work on any other stream would see the zeros
        for late, source in zip(inputs, sources):
            late.copy_(source)
        out = feed(cache, cache.sequence(), *inputs).cpu()
    assert error(out.numpy(), attention(*arrays)[0]) < BOUND


@pytest.fixture
def to_device(device, torch_device, monkeypatch):
    """With no GPU, a CPU tensor that holds a device's address passes for one; never read it."""
    if torch_device != "cpu":
        return lambda array: torch.from_numpy(array).to(torch_device)
    view_of, kept = kvx._dlpack._view_of_torch, []
    monkeypatch.setattr(
        kvx._dlpack, "_view_of_torch", lambda *given: view_of(*given)._replace(place=device._place)
    )

    def place(array):
        kept.append(copy := device.upload(array))
        memory = (ctypes.c_char * copy.nbytes).from_address(copy.address)
        return torch.frombuffer(memory, dtype=torch.float16).view(array.shape)

    return place


@pytest.mark.cuda
def test_tensors_of_changing_layouts_are_used_in_place(exact, device, to_device):
    cache = kvx.Cache(exact, device, layers=range(1))

    def check(arrays, inputs):
        out = np.zeros_like(arrays[0])
        cache.plan([sequence := cache.sequence()], len(out))
        cache.step(0, *inputs, out=out)
        assert sequence.length == len(out)
        assert error(out, attention(*arrays)[0]) < BOUND

    for seed, count in enumerate((8, 8, 5, 8)):
        arrays = tokens(count, seed)
        check(arrays, map(to_device, arrays))
        if seed:
            check(arrays, to_device(np.concatenate(arrays, 1)).split([4, 2, 2], 1))
            check(arrays, arrays)
            check(arrays, map(to_device, arrays))
    with pytest.raises(kvx.InvalidArgumentError, match="is bf16"):
        check(arrays, (to_device(x).view(torch.bfloat16) for x in arrays))


def test_the_pool_is_pytorchs_memory(exact, device, gpu):
    before = torch.cuda.memory_allocated()
    cache = kvx.torch.Cache(exact, device)
    sequence = cache.sequence()
    cache.plan([sequence], 100_000, append_only=True)
    assert torch.cuda.memory_allocated() - before >= cache.stats().page_bytes > 50e6
    del cache, sequence
    assert torch.cuda.memory_allocated() <= before


def test_pytorch_takes_a_device_array_in_place(device, gpu):
    array = device.upload(np.arange(4, dtype=np.float32))
    tensor = torch.from_dlpack(array)
    assert (tensor.data_ptr(), tensor.tolist()) == (array.address, [0, 1, 2, 3])
