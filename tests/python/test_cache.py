"""kvx.Cache and its sequences."""

import copy
import gc
import re
import subprocess
import weakref
from pathlib import Path

import numpy as np
import pytest
from reference import BOUND, GEOMETRY, attention, error, feed, tokens

import kvx
from kvx import _abi

INCLUDE = Path(__file__).parents[2] / "runtime/include"
HEADERS = "".join((INCLUDE / "kvx" / name).read_text() for name in ("kvx.h", "kvx_paged.h"))


def test_every_function_of_the_header_is_bound():
    declared = re.findall(r"^KVX_API [^(]*?(kvx_\w+)\(", HEADERS, re.MULTILINE)
    assert sorted(declared) == sorted(_abi.SIGNATURES)


def test_structs_match_the_header(tmp_path):
    """Each field's offset and each struct's size, as a C compiler sees them."""
    names = re.findall(r"^typedef struct (kvx_\w+) \{", HEADERS, re.MULTILINE)
    checks = ["#include <kvx/kvx_paged.h>"]
    for name in names:
        struct = getattr(_abi, name.removeprefix("kvx_").title().replace("_", ""))
        checks.append(f'_Static_assert(sizeof({name}) == {_abi.ctypes.sizeof(struct)}, "{name}");')
        for field, _ in struct._fields_:
            offset = getattr(struct, field).offset
            checks.append(f'_Static_assert(offsetof({name}, {field}) == {offset}, "{field}");')
    assert len(names) >= 9
    (tmp_path / "dlpack").mkdir()
    (tmp_path / "dlpack/dlpack.h").write_text(
        "typedef struct { char code, bits; short lanes; } DLDataType;\n"
        "typedef struct { int type, index; } DLDevice;\n"
        "typedef struct DLTensor DLTensor;\n"
    )
    command = ["cc", "-fsyntax-only", "-xc", f"-I{INCLUDE}", f"-I{tmp_path}", "-"]
    subprocess.run(command, input="\n".join(checks), text=True, check=True)


@pytest.mark.cuda
def test_a_ragged_batch_attends_as_the_reference_does(exact, device):
    cache = kvx.Cache(exact, device, layers=range(1, 2))
    sequences = [cache.sequence() for _ in range(3)]
    q, k, v = tokens(45)
    lse = np.empty((45, 4), np.float32)
    cache.plan(sequences, [40, 0, 5])
    out = cache.step(1, q, k, v, lse=lse)
    for rows in (slice(0, 40), slice(40, 45)):
        wanted, wanted_lse = attention(q[rows], k[rows], v[rows])
        assert error(out[rows], wanted) < BOUND
        assert error(lse[rows], wanted_lse) < BOUND
    assert out.dtype == np.float16
    assert [sequence.length for sequence in sequences] == [40, 0, 5]


@pytest.mark.cuda
def test_a_step_attends_over_what_read_returns(kivi, device):
    cache = kvx.Cache(kivi, device)
    sequence = cache.sequence()
    q, k, v = tokens(101)
    cache.plan([sequence], 100, append_only=True)
    for layer in cache.layers:
        cache.append(layer, k[:100], v[:100])
    held = sequence.read(1)
    assert (held.positions == np.arange(100)).all()
    assert 0.05 < error(held.keys.swapaxes(0, 1), k[:100]) < 0.5

    out = feed(cache, sequence, q[100:], k[100:], v[100:])
    keys = np.concatenate([held.keys.swapaxes(0, 1), k[100:]])
    values = np.concatenate([held.values.swapaxes(0, 1), v[100:]])
    assert error(out, attention(q[100:], keys, values)[0]) < BOUND
    stats = cache.stats()
    assert stats.sequences == 1
    assert 0 < stats.page_bytes < stats.reserved_bytes
    assert stats.tuning in ("default", "nearest")
    assert stats.append_schedule.startswith("append:") and stats.score_schedule == ""


def test_read_fills_only_the_arrays_given(exact, device):
    cache = kvx.Cache(exact, device)
    sequence = cache.sequence()
    assert sequence.read().keys.shape == (2, 0, 32)
    feed(cache, sequence, *tokens(3))
    positions = np.empty((2, 5), np.int32)
    sequence.read(into=kvx.Contents(positions=positions))
    assert positions.tolist() == [[0, 1, 2, -1, -1]] * 2


def test_no_policy_means_no_budget(exact, device):
    sequence = kvx.Cache(exact, device).sequence()
    assert (exact.policy, exact.signals, sequence.budget) == (None, (), None)
    with pytest.raises(kvx.InvalidArgumentError, match="no eviction policy"):
        sequence.set_budget(heavy_tokens=4)


def test_sinks_and_windows(device):
    library = kvx.compile("f16", target=device.target, sinks=True, sliding_window=8, **GEOMETRY)
    assert library.layer(1) == kvx.LayerInfo(
        8, pytest.approx(32**-0.5), None, True, 4, 2, 32, 32, None, 32
    )
    cache = kvx.Cache(library, device, layers=range(1))
    sequence = cache.sequence()
    q, k, v = tokens(20)
    sinks = np.arange(4, dtype=np.float32)
    cache.plan([sequence], 20)
    out = cache.step(0, q, k, v, sinks=sinks)
    assert error(out[-1:], attention(q[-1:], k[-8:], v[-8:], sinks)[0]) < BOUND
    assert sequence.read().positions[0].tolist() == list(range(12, 20))


def test_a_fork_and_a_drop_leave_the_parent_alone(kivi, device):
    cache = kvx.Cache(kivi, device)
    parent = cache.sequence()
    feed(cache, parent, *tokens(62))
    before = parent.read()
    child = parent.fork()
    feed(cache, child, *tokens(5, seed=1))
    child.drop(5)
    for sequence in (parent, child):
        assert sequence.length == 62
        assert (sequence.read().keys == before.keys).all()
    with pytest.raises(kvx.InvalidArgumentError, match="max_drop is 16"):
        parent.drop(17)


def test_a_max_drop_of_zero_allows_none(exact, device):
    cache = kvx.Cache(exact, device, max_drop=0)
    sequence = cache.sequence()
    feed(cache, sequence, *tokens(2))
    with pytest.raises(kvx.InvalidArgumentError, match="max_drop is 0"):
        sequence.drop(1)


def test_several_steps_under_one_plan_on_a_share_of_the_heads(exact, device):
    cache = kvx.Cache(exact, device, layers=range(1), kv_heads=1)
    sequence = cache.sequence()
    q, k, v = tokens(3)
    q, k, v = q[:, :2], k[:, :1], v[:, :1]
    cache.plan([sequence], steps=3)
    out = [cache.step(0, q[i : i + 1], k[i : i + 1], v[i : i + 1]) for i in range(3)]
    assert error(np.concatenate(out), attention(q, k, v)[0]) < BOUND
    with pytest.raises(kvx.InvalidStateError, match="planned steps"):
        cache.step(0, q, k, v)


def test_a_full_pool_changes_nothing(exact, device):
    cache = kvx.Cache(exact, device, max_bytes=1 << 20)
    sequence = cache.sequence()
    with pytest.raises(MemoryError, match="pool is full"):
        cache.plan([sequence], 100_000)
    assert sequence.length == 0
    q, k, v = tokens(4)
    assert error(feed(cache, sequence, q, k, v), attention(q, k, v)[0]) < BOUND


@pytest.mark.cuda
def test_the_callers_allocator_gets_its_memory_back(exact, device):
    alive = weakref.WeakSet()

    def allocate(size):
        if size > 1 << 30 or len(alive) > 40:
            raise MemoryError("no more today")
        array = device.empty([size], "u8")
        alive.add(array)
        return array

    cache = kvx.Cache(exact, device, allocator=allocate, slab_bytes=1 << 18)
    sequence = cache.sequence()
    q, k, v = tokens(70)
    assert error(feed(cache, sequence, q, k, v), attention(q, k, v)[0]) < BOUND
    assert sum(array.nbytes for array in alive) == cache.stats().reserved_bytes
    with pytest.raises(kvx.OutOfMemoryError, match="no more today"):
        cache.plan([sequence], 100_000)
    cache.release()
    assert not alive
    with pytest.raises(kvx.OutOfMemoryError, match="on the host"):
        kvx.Cache(exact, device, allocator=lambda size: np.empty(size, np.uint8))


def test_memory_is_freed_with_no_wait_for_the_collector(exact, device):
    gc.disable()
    try:
        cache = kvx.Cache(exact, device)
        sequence = cache.sequence()
        feed(cache, sequence, *tokens(100))
        assert cache.stats().pages > 0
        del sequence
        assert (cache.stats().sequences, cache.stats().pages) == (0, 0)
        watcher = weakref.ref(cache)
        del cache
        assert watcher() is None
    finally:
        gc.enable()


def test_released_objects_refuse_calls(exact, device):
    with kvx.Cache(exact, device) as cache:
        released, kept = cache.sequence(), cache.sequence()
        released.release()
        released.release()
        with pytest.raises(kvx.InvalidStateError, match="sequence has been released"):
            cache.plan([released])
        for original in (cache, kept):
            with pytest.raises(TypeError, match="fork"):
                copy.copy(original)
    for call in (cache.sequence, cache.stats, kept.fork, kept.read, lambda: kept.length):
        with pytest.raises(kvx.InvalidStateError, match="cache has been released"):
            call()
    kept.release()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache, s: cache.plan([s], -1), "tokens is -1"),
        (lambda cache, s: cache.plan([s], 2**32 + 1), "tokens is 4294967297"),
        (lambda cache, s: cache.plan([s], 1.5), "tokens is 1.5, not an integer"),
        (lambda cache, s: cache.plan([s], [1, 2]), "2 tokens given for 1 sequences"),
        (lambda cache, s: cache.plan([s, s]), "listed twice"),
        (lambda cache, s: cache.plan([0]), "sequences holds an object of type int"),
        (lambda cache, s: cache.plan([s], steps=0), "steps is 0"),
        (lambda cache, s: kvx.Cache(cache.library, cache.device).plan([s]), "another cache"),
        (lambda cache, s: s.drop(-1), "tokens is -1"),
        (lambda cache, s: s.read(2), "layer 2"),
        (lambda cache, s: cache.stats(-1), "layer is -1"),
        (lambda cache, s: kvx.Cache(cache.library, cache.device, layers=range(0)), "layers is 0"),
        (lambda cache, s: kvx.Cache(cache.library, cache.device, layers=[0]), "not a range"),
        (lambda cache, s: kvx.Cache(cache.library, cache.device, max_bytes=0), "max_bytes is 0"),
        (lambda cache, s: kvx.Cache(cache.library, cache.device, schedule="x"), "schedule 'x'"),
        (lambda cache, s: kvx.Cache(cache.library, "tpu:0"), "unknown device 'tpu:0'"),
        (lambda cache, s: kvx.Cache("kivi"), "kvx.compile"),
    ],
)
def test_a_bad_argument_is_named(exact, device, call, message):
    cache = kvx.Cache(exact, device)
    with pytest.raises(kvx.InvalidArgumentError, match=message):
        call(cache, cache.sequence())


def test_devices_and_libraries_that_do_not_fit(exact, device, tmp_path):
    assert kvx.Cache(exact).device.target == device.target
    with pytest.raises(kvx.NotFoundError, match="vulkan:99"):
        kvx.Cache(exact, "vulkan:99")
    with pytest.raises(kvx.NotFoundError, match="holds no libkvx"):
        kvx.Library(tmp_path)
