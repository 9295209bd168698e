"""What vLLM's scheduler does to a cache, on a real model. Every pool starts as NaN."""

import random

import pytest
from serving import BOUND, RING, gpu, prose, started

SCHEMES = {
    "no tail": "f16",
    "ring": RING,
    "sliding tail": {"preset": "kivi", "bits": 8},
}
DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 3,
    "prompt_lookup_min": 1,
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_chunks_and_prefix_hits(scheme):
    text = prose()
    with started(SCHEMES[scheme]) as engine:
        assert engine.llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        assert engine.error(engine.generate([text[:381]], 6)) < BOUND  # and across a block's edge

        # A sliding tail is kept only where an earlier request has missed.
        for suffix in (900, 950):
            (later,) = engine.generate([text[:270] + text[suffix : suffix + 9]], 2)
            assert engine.error([later]) < BOUND
        assert later.num_cached_tokens == 256

        engine.forget()
        together = engine.generate([text[:140], text[:129] + text[500:505]], 2)
        assert engine.error(together) < BOUND
        assert together[1].num_cached_tokens == 128


@pytest.mark.parametrize(("scheme", "blocks"), [("no tail", 5), ("ring", 9)])
def test_preemption(scheme, blocks):
    text = prose()
    pool = {"block_size": 128, "num_gpu_blocks_override": blocks}
    with started(SCHEMES[scheme], max_model_len=384, **pool) as engine:
        assert engine.error(engine.generate([text[:253], text[400:652]], 8)) < BOUND
        assert engine.count("num_preemptions") > 0


@pytest.mark.parametrize("scheme", ["no tail", "ring"])
def test_rejected_drafts_across_a_blocks_edge(scheme):
    text = prose()
    prompts = [(text[:40] * 4)[:123], text[:80] + text[:20] + text[100:125]]
    with started(SCHEMES[scheme], speculative_config=DRAFTS) as engine:
        assert engine.error(engine.generate(prompts, 10)) < BOUND
        accepted = engine.count("spec_decode_num_accepted_tokens")
        assert 0 < accepted < engine.count("spec_decode_num_draft_tokens")


@gpu
def test_graphs_give_the_tokens_of_eager_steps():
    text = prose()
    prompts = [text[first : first + 120 + first // 9] for first in range(0, 800, 200)]
    tokens = []
    # `enforce_eager` would turn off torch.compile too, whose sums round otherwise.
    for settings in ({"cudagraph_mode": "NONE"}, {}):
        with started(None, compilation_config=settings) as engine:
            results = engine.generate(prompts, 48)
            tokens.append([list(result.outputs[0].token_ids) for result in results])
    assert tokens[0] == tokens[1]


@gpu
def test_a_soak_of_requests_that_share_prefixes_and_are_preempted():
    text, draw = prose(), random.Random(0)
    with started(SCHEMES["ring"], max_num_seqs=32, num_gpu_blocks_override=60) as engine:
        for _ in range(6):
            starts = [draw.randrange(600, 900) for _ in range(64)]
            prompts = [
                text[: draw.randrange(300)] + text[at : at + draw.randrange(1, 60)] for at in starts
            ]
            assert engine.error(draw.sample(engine.generate(prompts, 140), 4)) < 2 * BOUND
        assert engine.count("num_preemptions") > 0
        assert engine.count("prefix_cache_hits") > 0
