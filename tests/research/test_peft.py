"""PEFT's wrapper goes round a model's own hooks."""

import peft
import pytest
import torch
from families import prompt, tiny

import kvx


@torch.no_grad()
def test_an_adapters_loss_and_text_go_through_kvx():
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama"), settings).eval()
    ids = prompt(model, 70)["input_ids"]
    standard = model(ids, labels=ids).loss
    attachment = kvx.hf.attach(model, "kivi", bits=1, residual_length=32)
    loss = model(ids, labels=ids).loss
    (scores,) = kvx.hf.log_likelihoods(model, [(ids[0, :1], ids[0, 1:])])
    assert abs(loss + scores.log_probs.mean()) < 1e-3
    assert abs(loss - standard) > 0.01
    model.generate(input_ids=ids, max_new_tokens=2)
    assert attachment.stats()[0].pages > 0


def test_a_file_knows_which_adapters_were_active(tmp_path):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny("llama"), settings).eval()
    kvx.hf.Cache(model, "f16").save(tmp_path / "cache")
    kvx.hf.Cache.load(model, tmp_path / "cache")
    with model.disable_adapter(), pytest.raises(kvx.IncompatibleError, match="active adapters"):
        kvx.hf.Cache.load(model, tmp_path / "cache")
