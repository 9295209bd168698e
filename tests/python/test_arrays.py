"""Every kind of array, on the host and on the device."""

import weakref

import numpy as np
import pytest
from reference import BOUND, GEOMETRY, attention, error, feed, tokens

import kvx

pytestmark = pytest.mark.cuda


class Foreign:
    """An array of a library that kvx knows only by DLPack."""

    def __init__(self, array):
        self.array = array
        self.streams = []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **keywords):
        self.streams.append(stream)
        return self.array.__dlpack__(**keywords)


class OldForeign(Foreign):
    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__()


class CopyingForeign(Foreign):
    def __dlpack__(self, *, stream=None, **keywords):
        return self.array.__dlpack__(copy=True, **keywords)


@pytest.fixture
def cache(exact, device):
    return kvx.Cache(exact, device, layers=range(1))


@pytest.mark.parametrize("kind", [Foreign, OldForeign])
def test_any_dlpack_array_on_the_host(cache, kind):
    q, k, v = tokens(9)
    sequence = cache.sequence()
    cache.plan([sequence], 9)
    assert error(cache.step(0, kind(q), kind(k), kind(v)), attention(q, k, v)[0]) < BOUND


@pytest.mark.parametrize("kind", [lambda array: array, Foreign])
def test_device_arrays_are_used_in_place(cache, device, kind, monkeypatch):
    q, k, v = tokens(9)
    arrays = [kind(device.upload(x)) for x in (q, k, v)]
    out = device.empty((9, 4, 32), np.float32)
    sequence = cache.sequence()
    cache.plan([sequence], 9, steps=2)
    with monkeypatch.context() as patch:
        for copying in ("_upload", "_download"):
            patch.delattr(kvx.DeviceArray, copying)
        cache.step(0, *arrays, out=kind(out))
        second = cache.step(0, *arrays)
    assert error(out.numpy(), attention(q, k, v)[0]) < BOUND
    twice = attention(q, np.concatenate([k, k]), np.concatenate([v, v]))[0]
    assert error(second.numpy(), twice) < BOUND
    if kind is Foreign:  # 1 is DLPack's name for CUDA's default stream
        assert set(arrays[1].streams) == {1 if device.id.startswith("cuda") else None}


def test_an_export_keeps_its_array_alive_and_no_longer(device):
    array = device.upload(np.arange(6, dtype=np.int32).reshape(2, 3).T)
    assert array.numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    watcher, capsule = weakref.ref(array), array.__dlpack__()
    del array
    assert watcher() is not None
    del capsule
    assert watcher() is None


def test_strided_inputs_and_outputs(cache):
    q, k, v = tokens(6)
    fused = np.concatenate([q, k, v], axis=1)
    fused.flags.writeable = False
    backwards = np.ascontiguousarray(v[::-1])[::-1]
    wide = np.full((8, 4, 64), 7, np.float32)
    sequence = cache.sequence()
    cache.plan([sequence], 6)
    cache.step(0, fused[:, :4], np.asfortranarray(k), backwards, out=wide[..., ::2])
    assert error(wide[:6, :, ::2], attention(q, k, v)[0]) < BOUND
    assert (wide[6:] == 7).all()
    assert (wide[..., 1::2] == 7).all()


def test_a_step_with_no_tokens(cache):
    assert feed(cache, cache.sequence(), *tokens(0)).shape == (0, 4, 32)


def test_bf16_through_pytorch(device, torch_device):
    torch = pytest.importorskip("torch")
    library = kvx.compile("f16", target=device.target, dtype=torch.bfloat16, **GEOMETRY)
    cache = kvx.Cache(library, device)
    q, k, v = (torch.from_numpy(x).bfloat16() for x in tokens(9))
    out = feed(cache, cache.sequence(), *(x.to(torch_device) for x in (q, k, v)))
    assert (out.dtype, str(out.device)) == (torch.bfloat16, torch_device)
    assert error(out.float().cpu().numpy(), attention(q.float(), k.float(), v.float())[0]) < 1e-2
    assert (device.upload(q).numpy() == q.float().numpy()).all()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("k", lambda x: x[:, :1], "k has 1 head, the library expects 2"),
        ("q", lambda x: x.astype(np.float32), "q is f32, the library expects f16"),
        ("v", lambda x: x.astype(np.float64), "v is float64"),
        ("v", lambda x: x.astype(">f2"), "v is >f2"),
        ("v", lambda x: Foreign(x.astype(np.int64)), "v is int64"),
        ("k", lambda x: x.tolist(), "k is a list"),
        ("k", lambda x: x[:2], "k has 2 rows, but the plan has 3"),
        ("q", lambda x: x[0], "q has 2 dimensions"),
        ("q", lambda x: None, "q is"),
        ("out", lambda x: np.broadcast_to(x, x.shape), "out is read-only"),
    ],
)
def test_a_bad_array_is_named_and_changes_nothing(cache, name, change, message):
    q, k, v = tokens(3)
    good = {"q": q, "k": k, "v": v, "out": np.empty_like(q)}
    sequence = cache.sequence()
    cache.plan([sequence], 3)
    with pytest.raises(kvx.InvalidArgumentError, match=message):
        cache.step(0, **{**good, name: change(good[name])})
    assert error(cache.step(0, **good), attention(q, k, v)[0]) < BOUND


def test_an_output_that_is_exported_as_a_copy_is_refused(cache):
    q, k, v = tokens(9)
    sequence = cache.sequence()
    cache.plan([sequence], 9)
    with pytest.raises(kvx.InvalidArgumentError, match="out is read-only"):
        cache.step(0, q, k, v, out=CopyingForeign(np.empty_like(q)))
    assert error(cache.step(0, CopyingForeign(q), k, v), attention(q, k, v)[0]) < BOUND
