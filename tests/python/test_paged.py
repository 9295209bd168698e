"""The paged API from Python. The conformance suite holds its kernels to the reference."""

import pickle

import numpy as np
import pytest
import torch
from reference import BOUND, GEOMETRY, attention, error, feed, tokens

import kvx
import kvx.torch

LIMITS = {"max_requests": 2, "max_rows": 300}
TABLE = [[4, 1, 3], [0, 5, 2]]


@pytest.fixture(scope="module")
def ring(device):
    return kvx.compile("kivi", target=device.target, residual="block", paged=True, **GEOMETRY)


@pytest.fixture(scope="module")
def plain(device):
    return kvx.compile("f16", target=device.target, paged=True, **GEOMETRY)


def poisoned_pool(library, table=TABLE):
    """Blocks of 128 tokens, and a ring for each request."""
    layout = library.paged_layout(0)
    blocks = np.full((6, 2, 128 // layout.unit_tokens * layout.unit_bytes), 0xFF, np.uint8)
    pool = kvx.Pool(blocks, np.int32(table))
    if not layout.tail_tokens:
        return pool
    tail = np.full((2, 2, layout.tail_tokens * layout.tail_row_bytes), 0xFF, np.uint8)
    return pool._replace(tail=tail, tail_table=np.int32([[1], [0]]))


def step(paged, pool, requests, ranges, **options):
    """Each request brings its tokens from `first` to `end`."""
    counts = [end - first for first, end in ranges]
    starts, lengths = np.int32([0, *np.cumsum(counts)]), np.int32([end for _, end in ranges])
    paged.plan(starts, lengths, sum(counts), longest_step=max(counts))
    parts = [[x[first:end] for x in qkv] for qkv, (first, end) in zip(requests, ranges)]
    return paged.step(0, pool, *map(np.concatenate, zip(*parts)), **options)


@pytest.mark.cuda
def test_a_chunk_beside_a_decode_step(plain, device):
    paged, pool = kvx.PagedAttention(plain, device, **LIMITS), poisoned_pool(plain)
    requests = [tokens(200), tokens(140, seed=1)]
    step(paged, pool, requests, [(0, 100), (0, 139)])
    lse = np.empty((101, 4), np.float32)
    out = step(paged, pool, requests, [(100, 200), (139, 140)], lse=lse)
    wanted = [attention(q[first:], k, v) for (q, k, v), first in zip(requests, (100, 139))]
    for got, parts in zip((out, lse), zip(*wanted)):
        assert error(got, np.concatenate(parts)) < BOUND
    assert paged.latest_plan.tuning == "default"


def test_the_pool_holds_what_a_cache_would_and_a_full_block_can_be_shared(ring, device):
    paged = kvx.PagedAttention(ring, device, **LIMITS)
    pool = poisoned_pool(ring, [[4, 1], [4, 2]])
    q, k, v = tokens(150)
    step(paged, pool, [(q, k, v)] * 2, [(0, 150), (128, 140)])

    own = kvx.compile("kivi", target=device.target, residual="block", **GEOMETRY)
    cache = kvx.Cache(own, device)
    sequence = cache.sequence()
    feed(cache, sequence, q, k, v)
    for request, length in enumerate((150, 140)):
        got, wanted = paged.read(pool, request, length), sequence.read()
        assert (got.keys == wanted.keys[:, :length]).all()
        assert (got.values == wanted.values[:, :length]).all()
    assert paged.read(pool, 0, 150, first=147).positions.tolist() == [[147, 148, 149]] * 2


def test_layers_that_share_a_pool_all_see_the_tail_that_a_long_step_replaces(ring, device):
    paged = kvx.PagedAttention(ring, device, **LIMITS)
    requests, ranges = [tokens(250), tokens(140, seed=1)], [(100, 250), (139, 140)]
    alone, shared = poisoned_pool(ring), poisoned_pool(ring)
    for pool in (alone, shared):
        step(paged, pool, requests, [(0, 100), (0, 139)])
    wanted = step(paged, alone, requests, ranges)
    for turn in range(3):
        out = step(paged, shared, requests, ranges, first=turn == 0, last=turn == 2)
        assert (out == wanted).all()
    assert (shared.blocks == alone.blocks).all() and (shared.tail == alone.tail).all()


def test_nothing_is_stored_in_a_null_block(ring, device):
    paged = kvx.PagedAttention(ring, device, has_null_block=True, **LIMITS)
    pool = poisoned_pool(ring, [[0, 0], [4, 2]])
    requests = [tokens(150), tokens(140, seed=1)]
    out = step(paged, pool, requests, [(0, 150), (0, 140)])
    assert error(out, np.concatenate([attention(*each)[0] for each in requests])) < BOUND
    assert (pool.blocks[0] == 0xFF).all() and (pool.tail[1] == 0xFF).all()
    assert np.isfinite(paged.read(pool, 1, 140).keys).all()


def test_steps_compile_with_no_graph_break(ring, device, torch_device):
    def layers(paged, pools, starts, lengths, q, k, v):
        paged.plan(starts, lengths, len(q), longest_step=len(q))
        return paged.step(1, pools[1], paged.step(0, pools[0], q * 2, k, v), k, v) * 2

    def there(array):
        return torch.from_numpy(array).to(torch_device)

    torch._dynamo.reset()
    backend = "aot_eager" if torch_device == "cpu" else "inductor"
    results = []
    for function in layers, torch.compile(layers, fullgraph=True, backend=backend):
        paged = kvx.torch.PagedAttention(ring, device, **LIMITS)
        pools = [kvx.Pool(*map(there, poisoned_pool(ring))) for _ in range(2)]
        outputs = []
        for first, end in (0, 126), (126, 129), (129, 130):
            batch = np.int32([0, end - first]), np.int32([end])
            qkv = [x[first:end] for x in tokens(130)]
            outputs.append(function(paged, pools, *map(there, (*batch, *qkv))))
        results.append((outputs, pools))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.cat(results[0][0]).isfinite().all()


def test_each_kind_of_library_names_the_other(plain, exact, device):
    with pytest.raises(kvx.Error, match="--paged"):
        kvx.PagedAttention(exact, device, **LIMITS)
    with pytest.raises(kvx.Error, match="paged"):
        kvx.Cache(plain, device)


def test_mistakes_are_named(ring, device):
    paged, pool = kvx.PagedAttention(ring, device, **LIMITS), poisoned_pool(ring)
    with pytest.raises(kvx.InvalidStateError, match="call plan"):
        paged.step(0, pool, *tokens(1))
    with pytest.raises(kvx.InvalidArgumentError, match="max_rows"):
        paged.plan(np.int32([0, 301]), np.int32([301]), 301)
    with pytest.raises(TypeError, match="make another"):
        pickle.dumps(paged)
    mistakes = {
        "tail": None,
        "blocks": np.ascontiguousarray(pool.blocks[:, :, :-16]),
        "block_table": pool.block_table.astype(np.int64),
    }
    for name, array in mistakes.items():
        with pytest.raises(kvx.InvalidArgumentError, match=name):
            step(paged, pool._replace(**{name: array}), [tokens(1)], [(0, 1)])
    assert (pool.tail == 0xFF).all()
