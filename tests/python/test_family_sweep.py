"""Every causal model type of the installed transformers is served rightly, or refused truly."""

import inspect

import pytest
import transformers
from families import BOUNDS
from family_sweep import PAGE, page, verdict
from tiny_models import causal_model_types
from torch import float32

pytestmark = pytest.mark.full

POPULAR = (
    "cohere2 gemma gemma2 gemma3_text glm4 gpt2 gpt_neox gpt_oss granite llama mistral mixtral "
    "olmo2 opt phi phi3 qwen2 qwen3 qwen3_moe smollm3 starcoder2"
)


@pytest.fixture
def verdict_of(device, torch_device):
    return lambda model_type: verdict(model_type, device.id, torch_device)


@pytest.mark.parametrize("model_type", causal_model_types())
def test_it_is_served_or_refused_with_a_true_reason(model_type, verdict_of):
    error, refusal, unbuilt = verdict_of(model_type)
    if unbuilt:
        pytest.skip(unbuilt[:200])
    if refusal is None:
        assert error < BOUNDS[float32]
        return
    assert model_type not in POPULAR.split()
    assert "trial pass" not in refusal
    if "AttentionInterface" in refusal:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
        classes = inspect.getsource(inspect.getmodule(kind)).split("\nclass ")[1:]
        users = [text.partition("(")[0] for text in classes if "ALL_ATTENTION_FUNCTIONS" in text]
        assert all("Vision" in name for name in users)


def test_the_docs_table_is_the_sweeps(verdict_of):
    if not PAGE.exists() or f"transformers {transformers.__version__}\n" not in PAGE.read_text():
        pytest.skip("the table is for the checkout's own version of transformers")
    assert PAGE.read_text() == page({name: verdict_of(name) for name in causal_model_types()})
