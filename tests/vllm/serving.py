"""A real engine, and transformers beside it."""

import contextlib
import functools
import os
from pydoc_data.topics import topics

import pytest
import torch
import transformers
import vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = "TRITON_INTERPRET" not in os.environ
# A model in fp16 is about 0.02 from one in fp32. A token read from the wrong place gives 1, or NaN.
BOUND = 0.06
RING = {"preset": "kivi", "bits": 8, "residual": "block"}
gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
SMALL = {
    "attention_backend": "KVX",
    "dtype": "float16",
    "enforce_eager": not ON_GPU,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 200,
    "kv_cache_memory_bytes": 64 << 20,
}


@functools.cache
def prose():
    return transformers.AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"]).input_ids


@functools.cache
def reference(model):
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )


class Engine:
    def __init__(self, llm, model):
        self.llm, self.model = llm, model

    def forget(self):
        assert self.llm.reset_prefix_cache()
        self.llm.collective_rpc("poison_pool")

    def generate(self, prompts, tokens):
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=tokens, logprobs=0, ignore_eos=True, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(requests, sampling, use_tqdm=False)

    def error(self, results):
        """The largest difference from transformers in a generated token's log-probability."""
        errors = []
        for result in results:
            tokens, logprobs = list(result.outputs[0].token_ids), result.outputs[0].logprobs
            ids = torch.tensor([[*result.prompt_token_ids, *tokens[:-1]]])
            with torch.no_grad():
                logits = reference(self.model)(ids).logits[0, -len(tokens) :]
            wanted = logits.log_softmax(-1)[range(len(tokens)), tokens]
            served = torch.tensor([logprobs[at][token].logprob for at, token in enumerate(tokens)])
            errors.append(served - wanted)
        worst = torch.cat(errors).abs().max().item()
        print(f"error {worst:.4f}")
        return worst

    def count(self, metric):
        return sum(each.value for each in self.llm.get_metrics() if each.name == f"vllm:{metric}")


@contextlib.contextmanager
def started(scheme, model=MODEL, **options):
    options = {**SMALL, "additional_config": {"kvx": scheme}, **options}
    llm = vllm.LLM(
        model, worker_extension_cls="worker_hooks.Poisoning", disable_log_stats=False, **options
    )
    try:
        engine = Engine(llm, model)
        engine.forget()
        yield engine
    finally:
        llm.llm_engine.engine_core.shutdown()
