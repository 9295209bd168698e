"""KVCacheX's parts beyond the kernels, against NumPy: low rank, clustering, hint and scheduler."""

import numpy as np
import pytest
import torch
import transformers
from families import BOUNDS, VOCABULARY, prompt, tiny
from reference import error

import kvx
from kvx.eval._sessions import CacheSession, KvxSession
from kvx.eval.kvcachex import _clustering, _config, _hint
from kvx.eval.kvcachex._scheduler import Scheduler
from kvx.eval.kvcachex._sessions import CompressedSession, Scheme

PROMPT, STEPS = 400, (1, 1, 5)
NO_EVICTION = "eviction: {enabled: false}\n"
EVICTION = """
eviction: {min_tokens_to_keep: 1, recent_tokens_to_keep: 24, decode_prune_margin: 0}
scheduler:
  {max_cache_tokens: 90, adaptive_window: no, compression_interval: 2, attention_probe_interval: 1}
"""
WINDOWED = ("gemma2", "gpt_oss")
FULL_ATTENTION = {"layer_types": ["full_attention"] * 2}
HINT = _hint.Hint("tiny", 0.5, dict(zip(_hint.FEATURES, (-3.0, 6.0, 2.0, -1.5, 4.0))))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model(torch_device):
    return tiny("llama", torch_device)


@pytest.fixture
def configure(tmp_path):
    def read(text):
        (tmp_path / "config.yaml").write_text(text)
        return _config.read(tmp_path / "config.yaml")

    return read


def start(model, config, hint=None):
    library = kvx.hf.Cache(model, hint.into_policy(config.spec) if hint else config.spec).library
    norms = _hint.embedding_norms(model)
    return CompressedSession(model, Scheme(config, library, hint, norms), PROMPT)


def text(model, tokens, seed=0):
    return prompt(model, tokens, seed=seed)["input_ids"]


def exact_states(model, ids):
    """[layer, keys or values, head, token, channel], rounded as a cache has them."""
    standard = CacheSession(model, transformers.DynamicCache())
    standard.feed(ids)
    pairs = [torch.cat([layer.keys, layer.values]) for layer in standard.cache.layers]
    return torch.stack(pairs).half().double().cpu().numpy()


def held_states(session):
    layers = [session.read(layer) for layer in range(2)]
    return np.array([(layer.keys, layer.values) for layer in layers])


def kept(session):
    return session.read(0).positions[0].tolist()


def assert_decodes_as_from(session, states, change=lambda layer, side, x: x):
    """A standard cache that holds `states`, and stores what `change` makes of later tokens."""
    model = session.model

    class Changing(transformers.DynamicCache):
        def update(self, keys, values, layer, *arguments, **options):
            pair = [change(layer, i, x[0].cpu().numpy()) for i, x in enumerate((keys, values))]
            pair = [torch.from_numpy(x)[None].to(keys) for x in pair]
            return super().update(*pair, layer, *arguments, **options)

    standard, seen = Changing(), PROMPT
    for layer, pair in enumerate(torch.from_numpy(states).to(model.device, model.dtype)):
        standard.update(*pair[:, None], layer)
    for tokens in STEPS:
        ids = text(model, tokens, seed=seen)
        positions = torch.arange(seen, seen + tokens, device=model.device)[None]
        wanted = model(ids, past_key_values=standard, position_ids=positions).logits[:, -1]
        assert error(session.feed(ids).cpu().numpy(), wanted.cpu().numpy()) < BOUNDS[model.dtype]
        seen += tokens


@pytest.mark.parametrize(
    ("family", "ratio"),
    [
        ("llama", 0.5),
        ("llama", 0.3),  # a rank of 9 in the narrowest head
        *(pytest.param(x, 0.5, marks=pytest.mark.full) for x in ("gemma2", "gpt_oss", "gpt2")),
    ],
)
def test_low_rank_is_numpys_svd_in_fewer_bytes(family, ratio, configure, torch_device):
    model = tiny(family, torch_device, **(FULL_ATTENTION if family in WINDOWED else {}))
    config = configure(f"{NO_EVICTION}compression: {{method: low_rank, low_rank_ratio: {ratio}}}")
    session, ids = start(model, config), text(model, PROMPT)
    session.feed(ids)

    states, rank = exact_states(model, ids), int(ratio * 32)
    left, singular, right = np.linalg.svd(states, full_matrices=False)
    truncated = left[..., :rank] * singular[..., None, :rank] @ right[..., :rank, :]
    assert error(held_states(session), truncated) < 2e-3
    assert error(truncated, states) > 0.05

    width = max(rank, 16)
    pool, bases = session.cache.stats()[0], 2 * 2 * 2 * 32 * width * 2
    assert session.cache.library.key_dim == width
    assert session.nbytes == pool.page_bytes + pool.ring_bytes + bases + 4 * PROMPT
    assert session.nbytes < (width / 32 + 0.2) * session.trace.peak_cache_bytes
    assert session.nbytes < 2 * states.size

    onto = right[..., :rank, :].swapaxes(-1, -2) @ right[..., :rank, :]
    assert_decodes_as_from(session, truncated, lambda layer, side, x: x @ onto[layer, side])


def test_clustering_is_numpys_k_means_in_fewer_bytes(model, configure):
    config = configure(
        f"{NO_EVICTION}compression: {{method: clustering, min_seq_for_clustering: 300}}"
    )
    session, ids = start(model, config), text(model, PROMPT)
    session.feed(ids)
    states, held, positions = exact_states(model, ids), held_states(session), kept(session)
    prefix, clusters = 280, 126  # 0.7 of the tokens, and 0.45 of those
    assert positions[clusters:] == list(range(prefix, PROMPT))

    # One more round of Lloyd's algorithm, from the cache's centres, changes nothing.
    points, centres = (np.moveaxis(x, 3, 0).reshape(x.shape[3], -1) for x in (states, held))
    distances = np.linalg.norm(points[:prefix, None] - centres[:clusters], axis=2)
    members = [np.flatnonzero(distances.argmin(axis=1) == index) for index in range(clusters)]
    assert positions[:clusters] == [group[0] for group in members]
    means = [states[:, :, :, group].mean(axis=3, keepdims=True) for group in members]
    wanted = np.concatenate([*means, states[:, :, :, prefix:]], axis=3)
    assert error(held, wanted) < 1e-3

    assert session.nbytes < 0.75 * session.trace.peak_cache_bytes
    assert session.nbytes < 2 * states.size
    assert_decodes_as_from(session, wanted)
    assert kept(session)[-3:] == [PROMPT + sum(STEPS) - back for back in (3, 2, 1)]


@pytest.mark.parametrize("noise", [0, 0.01])
def test_k_means_finds_planted_clusters(noise):
    random = np.random.default_rng(0)
    planted = np.concatenate([np.arange(12), random.integers(12, size=88)])
    states = random.standard_normal((2, 12, 16))[:, planted]
    states = torch.from_numpy(states + noise * random.standard_normal(states.shape)).float()
    assert _clustering.assign([states], 100, 12, seed=7).tolist() == planted.tolist()
    assert not _clustering.assign([torch.ones(2, 10, 16)], 10, 4, seed=7).any()


@pytest.mark.parametrize(
    "method", ["low_rank", "hybrid", pytest.param("clustering", marks=pytest.mark.full)]
)
def test_eviction_goes_on_in_a_rebuilt_cache(method, model, configure):
    config = configure(
        f"compression: {{method: {method}, min_seq_for_low_rank: 90, min_seq_for_clustering: 90,"
        " segment_tail_tokens: 16, segment_flush_tokens: 16}\n" + EVICTION
    )
    session = start(model, config, HINT)
    session.feed(text(model, 60))
    session.feed(text(model, 70, seed=1))
    before = session.cache.read(1, signal="hint")
    assert (session.trace.live_tokens, session.trace.rebuilds) == ([60, 90], 0)
    session.feed(text(model, 1))
    assert session.trace.rebuilds == 1
    assert session.cache.live_tokens == (90 if method == "low_rank" else 90 - 62 + 27)

    after = session.cache.read(1, signal="hint")
    assert after.positions[0, -24:].tolist() == list(range(107, 131))
    assert np.array_equal(after.scores[0, -24:-1], before.scores[0, -23:])
    assert session.cache.read(1, signal="attention").scores.sum() > 0
    assert (session.cache.read(1).keys.dtype, session.cache.read(1).keys.shape[2]) == ("f4", 32)
    session.feed(text(model, 50, seed=2))
    assert len(kept(session)) == 90
    assert kept(session)[-24:] == list(range(157, 181))
    assert kept(session) == sorted(set(kept(session)))


def test_the_device_works_the_regression_on_current_signals(model, configure):
    config, ids = configure("compression: {enabled: false}\n" + EVICTION), text(model, 91)
    sessions = cut, whole = [start(model, config, HINT) for _ in range(2)]
    cut.cache.set_budget(min_length=91)
    whole.cache.set_budget(min_length=999)
    for session in sessions:
        session._scheduler.budget = 60
        session.feed(ids[:, :90])
        session.feed(ids[:, 90:])

    def signal(name):
        return sum(whole.cache.read(layer, signal=name).scores.sum(axis=0) for layer in range(2))

    def normalized(x):
        return x / x.max()

    tokens, age = ids[0].cpu().numpy(), np.arange(91)[::-1]
    counts = [np.sum(tokens[: max(at + 1, 90)] == token) for at, token in enumerate(tokens)]
    norms = normalized(np.linalg.norm(model.get_input_embeddings().weight.cpu().numpy(), axis=1))
    features = [normalized(x) for x in (age, signal("attention"), signal("last_attention"))]
    features += [norms[tokens], 1 / np.array(counts)]
    hint = 1 / (1 + np.exp(-(np.array(list(HINT.weights.values())) @ features + HINT.bias)))
    attention = normalized(0.7 * signal("attention") + 0.3 * signal("last_attention"))
    plain = 0.45 * attention + 0.2 * np.linspace(0, 1, 91) + 2 * (attention >= 0.002)

    def survivors(priority):
        heavy = 16 + np.argsort(priority[16:67])[-20:]
        return [*range(16), *sorted(heavy), *range(67, 91)]

    assert kept(cut) == survivors(plain + 0.35 * hint)
    assert kept(cut) != survivors(plain + 0.35 * attention)


def test_hints_follow_a_padded_batch(model, configure):
    cache = kvx.hf.Cache(
        model, HINT.into_policy(configure("compression: {enabled: false}\n" + EVICTION).spec)
    )
    hints = torch.arange(10.0).view(2, 5)
    cache.set_hints(hints[:, :4])
    with pytest.raises(kvx.InvalidArgumentError, match=r"shape \(2, 4\), not \(2, 5\)"):
        model(**prompt(model, 5, 3), past_key_values=cache)
    cache.set_hints(hints)
    model(**prompt(model, 5, 3), past_key_values=cache)
    KvxSession(model, cache).feed(torch.full((2, 1), VOCABULARY - 1))
    np.testing.assert_equal(cache.read(1, 1, signal="hint").scores[0], [7, 8, 9, np.nan])


def test_the_regression_recovers_the_weights_that_made_its_labels(tmp_path):
    random = np.random.default_rng(0)
    features, weights = random.random((40000, 5)) * [1, 0.01, 1, 1, 0], [-3, 400, 2, 0, 0]
    labels = random.random(40000) < 1 / (1 + np.exp(-(features @ weights - 0.5)))
    hint = _hint.fit("made up", features, labels)
    assert list(hint.weights.values()) == pytest.approx(weights, rel=0.05, abs=0.1)
    # Classes that weigh alike move only the bias.
    assert hint.bias == pytest.approx(-0.5 - np.log(labels.sum() / (~labels).sum()), abs=0.1)
    (tmp_path / "hint.json").write_text(hint.to_json())
    assert _hint.load(tmp_path / "hint.json") == hint
    assert _hint.labels_of(np.arange(100.0), 0.7).tolist() == [False] * 30 + [True] * 70


def test_the_scheduler_shrinks_under_pressure_and_grows_in_calm(configure):
    def budgets(settings, *steps):
        scheduler = Scheduler(configure(settings), 1000)
        for memory, latency in steps:
            scheduler.observe(int(memory * 2**32) + 1, latency)
        return [decision.budget for decision in scheduler.history], scheduler

    steps = [(0, 0), (0, 40), (0.8, 0), (0.5, 0), (0, 29), (0.39, 28)]
    assert budgets("", *steps)[0] == [384, 307, 245, 245, 245, 294]
    assert budgets("edge: {simulate_edge: false}", (2, 0))[0] == [384]
    assert budgets("scheduler: {pressure_latency_ms: 0}", (0, 999))[0] == [384]
    assert budgets("scheduler: {adaptive_window: false}", (1, 99))[1].budget == 384
    assert budgets("scheduler: {max_cache_tokens: 0}", (1, 99))[1].budget == 700
    history, scheduler = budgets("", *[(1, 0)] * 6)
    assert history == [307, 245, 196, 156, 128, 128]
    assert scheduler.parts() == {"heavy_tokens": 0, "recent_tokens": 112}


@pytest.mark.parametrize(
    "settings", ["", "scheduler: {base_cache_tokens: 130}", "eviction: {pin_first_tokens: 500}"]
)
def test_the_scheduler_starts_with_the_budget_of_kvx_gens_spec(settings, configure):
    config = configure(settings)
    parts = Scheduler(config, 1000).parts()
    assert (
        "heavy {heavy_tokens} tokens recent {recent_tokens} tokens".format(**parts) in config.spec
    )
