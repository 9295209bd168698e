"""Passes with labels, and log-likelihoods, against decoding one token at a time."""

import gc
import weakref

import pytest
import torch
from families import prompt, tiny
from todays_models import todays

import kvx

COARSE = {"bits": 1, "residual_length": 32}
BOUND = 2e-2  # of a log-probability: another batch rounds the model's sums otherwise


@pytest.fixture(scope="module")
def model(torch_device):
    return tiny("llama", torch_device)


@pytest.fixture(scope="module")
def make(model, device):
    return lambda **more: kvx.hf.Cache(model, "kivi", device=device, **COARSE, **more)


@torch.no_grad()
def decoded(model, cache, ids, first):
    """The log-probabilities of one row's tokens from `first` on."""
    logits = [model(ids[None, :first], past_key_values=cache).logits[0, -1]]
    logits += [model(x.view(1, 1), past_key_values=cache).logits[0, -1] for x in ids[first:-1]]
    return torch.stack(logits).float().log_softmax(-1).gather(1, ids[first:, None])[:, 0]


@torch.no_grad()
def test_the_loss_is_that_of_decoding(model, make):
    ids = prompt(model, 70)["input_ids"]
    cache = make()
    output = model(ids, labels=ids, past_key_values=cache, output_hidden_states=True)
    assert output.loss.item() == pytest.approx(
        -decoded(model, make(), ids[0], 1).mean().item(), abs=1e-3
    )
    assert abs(output.loss - model(ids, labels=ids).loss) > 0.02
    assert output.logits.shape[1] == output.hidden_states[-1].shape[1] == 70
    assert cache.get_seq_length() == 70
    assert model(ids, labels=ids, past_key_values=make(), return_dict=False)[0] == output.loss


@pytest.mark.parametrize(
    "policy",
    [{}, {"policy": "h2o", "heavy_tokens": 20, "recent_tokens": 20}],
    ids=["plain", "h2o"],
)
@torch.no_grad()
def test_each_row_has_its_own_prompt_and_padding(model, make, policy):
    ids = prompt(model, 64, 64, 64)["input_ids"]
    spans = [(0, 45, 64), (3, 38, 50), (0, 64, 64)]  # its start, its first label, its end
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for row, (start, first, end) in enumerate(spans):
        mask[row, start:end], labels[row, first:end] = 1, ids[row, first:end]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache = make(**policy)
    output = model(
        ids, attention_mask=mask, position_ids=positions, labels=labels, past_key_values=cache
    )
    wanted = []
    for row, (start, first, end) in enumerate(spans[:2]):
        wanted.append(decoded(model, make(**policy), ids[row, start:end], first - start))
        got = (
            output.logits[row, first - 1 : end - 1]
            .log_softmax(-1)
            .gather(1, ids[row, first:end, None])
        )
        assert (got[:, 0] - wanted[-1]).abs().max() < BOUND
    assert output.loss.item() == pytest.approx(-torch.cat(wanted).mean().item(), abs=BOUND)
    model(
        ids[:, :1],
        attention_mask=torch.nn.functional.pad(mask, (0, 1), value=1),
        past_key_values=cache,
    )
    assert cache.read(0, 1).positions.max() == 47


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        *(
            pytest.param(x, marks=pytest.mark.full)
            for x in ("gemma4_text", "deepseek_v3", "llama4_text")
        ),
    ],
)
@torch.no_grad()
def test_todays_models_score_as_the_standard_cache_does_at_16_bits(family, device, torch_device):
    model = todays(family, torch_device)
    ids = prompt(model, 20)["input_ids"]
    loss = model(ids, labels=ids, past_key_values=kvx.hf.Cache(model, "f16", device=device)).loss
    assert loss.item() == pytest.approx(model(ids, labels=ids).loss.item(), abs=5e-3)


@pytest.mark.full
@torch.no_grad()
def test_layers_that_keep_one_set_take_turns(model, make):
    policy = {"policy": "kvcachex", "heavy_tokens": 10, "recent_tokens": 10, "slack": 0}
    ids = prompt(model, 60)["input_ids"]
    loss = model(ids, labels=ids, past_key_values=make(**policy)).loss
    assert loss.item() == pytest.approx(
        -decoded(model, make(**policy), ids[0], 1).mean().item(), abs=1e-3
    )


def test_an_attached_model_scores_through_kvx_unless_it_is_training(make, device, torch_device):
    model = tiny("llama", torch_device)
    ids = prompt(model, 70)["input_ids"]
    standard = model(ids, labels=ids).loss
    with kvx.hf.attach(model, "kivi", device=device, **COARSE) as attachment:
        loss = model(ids, labels=ids).loss
        assert loss == model(ids, labels=ids, past_key_values=attachment.cache()).loss != standard
        with pytest.raises(kvx.UnsupportedError, match="no gradient"):
            loss.backward()
        assert model.train()(ids, labels=ids).loss == standard


def test_log_likelihoods_of_a_ragged_batch(model, make):
    texts = [prompt(model, n, seed=n)["input_ids"][0] for n in (60, 41, 2)]
    firsts = [40, 40, 1]
    requests = [
        (text[:first].tolist(), text[first:].tolist()) for text, first in zip(texts, firsts)
    ]
    cache = make()
    for lead in (0, 1):
        scores = kvx.hf.log_likelihoods(model, requests, cache, decoded_context=lead)
        for (log_probs, is_greedy), text, first in zip(scores, texts, firsts):
            wanted = decoded(model, make(), text, max(first - lead, 1))[first - len(text) :].cpu()
            assert log_probs.shape == is_greedy.shape == wanted.shape
            assert (log_probs - wanted).abs().max() < BOUND
    assert cache.get_seq_length() == 0


def test_log_likelihoods_go_on_from_a_cache_and_know_the_greedy_tokens(model, make):
    inputs, cache = prompt(model, 40), make()
    text = model.generate(**inputs, past_key_values=make(), max_new_tokens=5)[0]
    with torch.no_grad():
        model(inputs["input_ids"], past_key_values=cache)
    requests = [(text[40:41], text[41:]), (text[40:41], (text[41:] + 1) % 32)]
    right, wrong = kvx.hf.log_likelihoods(model, requests, cache)
    assert right.is_greedy.all()
    assert not wrong.is_greedy[0]
    with pytest.raises(kvx.InvalidArgumentError, match="at least one token"):
        kvx.hf.log_likelihoods(model, [([], [3])], cache)
    with pytest.raises(kvx.InvalidArgumentError, match="attach"):
        kvx.hf.log_likelihoods(model, [([3], [3])])
    with pytest.raises(kvx.InvalidArgumentError, match="decoded_context"):
        kvx.hf.log_likelihoods(model, requests, cache, decoded_context=-1)


@torch.no_grad()
def test_no_padding_of_kvxs_own_reaches_a_recurrent_state(device, torch_device):
    model = todays("qwen3_5_text", torch_device)
    ids, cache = prompt(model, 30)["input_ids"], kvx.hf.Cache(model, "f16", device=device)
    model(ids[:, :12], past_key_values=cache)
    text, wanted = ids[0], model(ids).logits[0].float().log_softmax(-1).cpu()
    ends = (14, 20)
    scores = kvx.hf.log_likelihoods(model, [(text[12:n], text[n : n + 3]) for n in ends], cache)
    for (log_probs, _), n in zip(scores, ends):
        plain = wanted[n - 1 : n + 2].gather(1, text[n : n + 3, None].cpu())[:, 0]
        assert (log_probs - plain).abs().max() < BOUND

    both = ids.repeat(2, 1)
    labels = both.clone()
    labels[1, :9] = -100
    cache.batch_repeat_interleave(2)
    with pytest.raises(kvx.UnsupportedError, match="must begin in one column"):
        model(both, labels=labels, past_key_values=cache)
    cache.reset()
    loss = model(both, labels=labels, past_key_values=cache).loss
    assert loss.item() == pytest.approx(model(both, labels=labels).loss.item(), abs=5e-3)
    with pytest.raises(kvx.InvalidStateError, match="recurrent states"):
        model(both[:, :1], past_key_values=cache)


@torch.no_grad()
def test_scores_that_would_mislead_are_refused(model, device):
    ids = prompt(model, 200)["input_ids"]
    cache = kvx.hf.Cache(model, "f16", device=device, policy="scored")
    with pytest.raises(kvx.UnsupportedError, match="would evict nothing"):
        model(ids, labels=ids, past_key_values=cache)
    packed = torch.arange(200, device=ids.device)[None] % 50
    with pytest.raises(kvx.UnsupportedError, match="packed texts"):
        model(ids, labels=ids, position_ids=packed, past_key_values=cache)


@torch.no_grad()
def test_a_pass_that_fails_in_a_later_piece_asks_for_a_reset(model, make):
    ids, cache = prompt(model, 20)["input_ids"], make()

    def fail(module, arguments):
        if cache.get_seq_length():
            raise RuntimeError("no memory")

    with model.model.embed_tokens.register_forward_pre_hook(fail), pytest.raises(RuntimeError):
        model(ids, labels=ids, past_key_values=cache)
    with pytest.raises(kvx.InvalidStateError, match="some of its tokens had been stored"):
        model(ids, past_key_values=cache)
    cache.reset()
    model(ids, labels=ids, past_key_values=cache)


@torch.no_grad()
def test_a_pass_with_labels_needs_no_collection_to_free_its_cache(model, make):
    ids, cache = prompt(model, 20)["input_ids"], make()
    alive = weakref.ref(cache)
    gc.disable()
    try:
        model(ids, labels=ids, past_key_values=cache)
        del cache
        assert alive() is None
    finally:
        gc.enable()
