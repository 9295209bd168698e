"""Caches that are saved and loaded, sequences that are exported, and crops of any depth."""

import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from families import generate, prompt, tiny
from reference import feed, tokens
from todays_models import todays

import kvx
from kvx.hf import _fingerprint, _saved

SHORT = {"residual_length": 32}


@pytest.fixture(scope="module")
def model(torch_device):
    return tiny("llama", torch_device)


def filled(model, device, spec="kivi", lengths=(150, 90), **overrides):
    cache, inputs = kvx.hf.Cache(model, spec, device=device, **overrides), prompt(model, *lengths)
    text = generate(model, cache, inputs, 3)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    return cache, {"input_ids": text, "attention_mask": mask}


def next_logits(model, cache, inputs):
    output = generate(model, cache, inputs, 4, output_logits=True, return_dict_in_generate=True)
    return torch.stack(output.logits)


@pytest.fixture(scope="module")
def saved(model, device, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "cache.safetensors"
    filled(model, device, **SHORT)[0].save(path)
    return path


_IN_A_NEW_PROCESS = """
import sys, torch, kvx
from test_saving import next_logits, tiny
folder, torch_device, device = sys.argv[1:]
model = tiny("llama", torch_device)
cache = kvx.hf.Cache.load(model, folder + "/cache", device=device)
torch.save(next_logits(model, cache, torch.load(folder + "/inputs")), folder + "/logits")
"""


def test_a_new_process_gets_the_same_bits(model, device, torch_device, tmp_path):
    cache, inputs = filled(model, device, "kvx", (400, 290))
    cache.save(tmp_path / "cache")
    assert (tmp_path / "cache").stat().st_size <= 1.1 * cache.nbytes
    torch.save(inputs, tmp_path / "inputs")
    command = [sys.executable, "-c", _IN_A_NEW_PROCESS, tmp_path, torch_device, device.id]
    subprocess.run(command, check=True, cwd=Path(__file__).parent)
    assert torch.equal(torch.load(tmp_path / "logits"), next_logits(model, cache, inputs))


_POLICIES = "h2o_mean minikv snapkv pyramidkv adakv streaming tova knorm kvcachex scored marked"


@pytest.mark.parametrize(
    "policy", ["h2o", *(pytest.param(x, marks=pytest.mark.full) for x in _POLICIES.split())]
)
def test_a_policy_goes_on_as_it_would_have(model, device, tmp_path, policy):
    cache, inputs = filled(model, device, policy=policy, **SHORT, heavy_tokens=20, recent_tokens=20)
    cache.set_budget(heavy_tokens=10)
    cache.save(tmp_path / "cache")
    loaded = kvx.hf.Cache.load(model, tmp_path / "cache", device=device)
    assert torch.equal(next_logits(model, loaded, inputs), next_logits(model, cache, inputs))
    assert (loaded.read(1, 1).positions == cache.read(1, 1).positions).all()


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_text",
        *(
            pytest.param(x, marks=pytest.mark.full)
            for x in ("falcon_h1", "gemma4_text", "deepseek_v3", "llama4_text")
        ),
    ],
)
def test_states_windows_and_latents_are_saved_too(family, device, torch_device, tmp_path):
    model = todays(family, torch_device)
    cache, inputs = filled(model, device, "f16", (150, 20))
    cache.save(tmp_path / "cache")
    loaded = kvx.hf.Cache.load(model, tmp_path / "cache", device=device)
    assert torch.equal(next_logits(model, loaded, inputs), next_logits(model, cache, inputs))


@pytest.mark.cuda
def test_a_file_goes_between_cuda_and_vulkan(model, device, saved, tmp_path):
    if not device.id.startswith("cuda"):
        pytest.skip("needs --device cuda:0, beside Vulkan")
    on_host = copy.deepcopy(model).cpu()  # Vulkan cannot reach tensors on a CUDA GPU
    here = kvx.hf.Cache.load(model, saved, device=device)
    there = kvx.hf.Cache.load(on_host, saved, device="vulkan:0")
    there.save(tmp_path / "back")
    back = kvx.hf.Cache.load(model, tmp_path / "back", device=device)
    for other in (there, back):
        for name in ("keys", "values"):
            assert getattr(other.read(1), name) == pytest.approx(
                getattr(here.read(1), name), rel=1e-6, abs=1e-6
            )
    inputs = filled(model, device, **SHORT)[1]
    host_inputs = {name: tensor.cpu() for name, tensor in inputs.items()}
    assert next_logits(on_host, there, host_inputs)[0] == pytest.approx(
        next_logits(model, here, inputs)[0].cpu(), abs=0.02
    )


def test_an_empty_cache_is_saved(model, device, tmp_path):
    kvx.hf.Cache(model, "kivi", device=device, **SHORT).save(tmp_path / "cache")
    generate(model, kvx.hf.Cache.load(model, tmp_path / "cache", device=device), prompt(model, 5))


def test_another_model_or_spec_is_refused_by_name(model, device, saved, torch_device):
    def refusal(of, *spec, **options):
        with pytest.raises(kvx.IncompatibleError, match=f"cannot load {saved}") as error:
            kvx.hf.Cache.load(of, saved, *spec, device=device, **options)
        return str(error.value)

    assert "its type was llama, and this model's is qwen3" in refusal(tiny("qwen3", torch_device))
    assert "with base 500 " in refusal(tiny("llama", torch_device, rope_theta=500.0))
    tuned = copy.deepcopy(model)
    tuned.model.layers[0].mlp.up_proj.weight.data *= 1.001
    assert "the weights of model.layers.0.mlp.up_proj.weight differ" in refusal(tuned)
    assert "the bits of layer 0 was 2 and 2" in refusal(model, "f16")
    assert "max_drop was 32" in refusal(model, max_drop=4)
    kvx.hf.Cache.load(tiny("llama", torch_device, torch.float16), saved, device=device)


def test_each_kind_of_layers_rope_tells_models_apart(torch_device):
    model = tiny("gemma3_text", torch_device)
    described, samples = _fingerprint.describe(model), _fingerprint.sample(model)
    config = model.config
    if hasattr(config, "rope_local_base_freq"):
        config.rope_local_base_freq = 77
    else:
        config.rope_parameters["sliding_attention"]["rope_theta"] = 77
    with pytest.raises(kvx.IncompatibleError, match="with base 77 "):
        _fingerprint.require_same(model, described, samples)


def test_a_file_has_the_usual_permissions(saved, tmp_path):
    (tmp_path / "plain").touch()
    assert saved.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_truncated_or_damaged_file_is_refused_by_name(model, device, saved, tmp_path):
    data, path, draw = saved.read_bytes(), tmp_path / "damaged", random.Random(0)
    library = kvx.hf.Cache.load(model, saved, device=device).library
    header = 8 + int.from_bytes(data[:8], "little")
    copies = [data[:length] for length in (0, 7, header - 1, header + 9, len(data) - 1)]
    for trial in range(120):
        changed = bytearray(data)
        changed[draw.randrange(header - 8 if trial % 2 else len(data))] ^= 1 << draw.randrange(8)
        copies.append(changed)
    for changed in copies:
        path.write_bytes(changed)
        with pytest.raises(
            (kvx.InvalidArgumentError, kvx.IncompatibleError), match=f"cannot load {path}"
        ):
            kvx.hf.Cache.load(model, path, library, device=device)
    safetensors.torch.save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(kvx.InvalidArgumentError, match="not a saved kvx cache"):
        kvx.hf.Cache.load(model, path)
    with pytest.raises(kvx.NotFoundError, match="no file"):
        kvx.hf.Cache.load(model, tmp_path / "absent")


def test_any_forged_count_is_refused_or_harmless(model, device, saved, tmp_path):
    library = kvx.hf.Cache.load(model, saved, device=device).library
    with safetensors.safe_open(saved, "pt") as file:
        metadata = file.metadata()
    tensors, draw, refused = safetensors.torch.load_file(saved), random.Random(0), 0
    counted = {name: x for name, x in tensors.items() if not name.startswith("sequence.")}
    for _ in range(150):
        state = json.loads(metadata["state"])
        table = draw.choice([state, state["batch"], state["batch"], state["model"]])
        table[draw.choice(list(table))] = draw.choice(
            [None, -1, 0, 7, 2**40, 0.5, "x", [], [[1, 2]], {"a": 1}]
        )
        text = json.dumps(state)
        forged = {**metadata, "state": text, "checksum": _saved._checksum(text, counted)}
        safetensors.torch.save_file(tensors, tmp_path / "forged", forged)
        try:
            cache = kvx.hf.Cache.load(model, tmp_path / "forged", library, device=device)
        except (kvx.InvalidArgumentError, kvx.IncompatibleError):
            refused += 1
        else:
            assert cache.read(0).positions.max() == 151
    assert refused > 75


def test_a_failed_save_leaves_the_old_file(model, device, tmp_path, monkeypatch):
    cache, path = filled(model, device, **SHORT)[0], tmp_path / "cache"
    path.write_bytes(b"old")

    def full_disk(tensors, name, metadata):
        Path(name).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", full_disk)
    with pytest.raises(kvx.InvalidArgumentError, match="No space left"):
        cache.save(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_sequence_goes_to_the_host_and_back(kivi, device):
    cache = kvx.Cache(kivi, device, layers=range(1))
    sequence = cache.sequence()
    feed(cache, sequence, *tokens(100))
    data, keys = sequence.export(), sequence.read().keys
    sequence.release()
    assert cache.stats().pages == 0
    assert (cache.import_sequence(bytes(data)).read().keys == keys).all()
    with pytest.raises(kvx.InvalidArgumentError, match="not an exported sequence"):
        cache.import_sequence("text")


@torch.no_grad()
def test_a_crop_of_any_depth_leaves_the_earlier_tokens(model, device):
    inputs = prompt(model, 300, 260)
    ids, mask = inputs.values()
    cache = kvx.hf.Cache(model, "f16", device=device)
    wanted = model(**inputs, past_key_values=cache).logits[:, 229:]
    before = cache.nbytes
    cache.crop(-71)
    assert cache.get_seq_length() == 229
    assert cache.nbytes < before
    got = model(ids[:, 229:], attention_mask=mask, past_key_values=cache).logits
    assert (got - wanted).norm() < 4e-3 * wanted.norm()


def test_a_crop_under_a_policy_keeps_the_survivors(model, device):
    cache, inputs = filled(model, device, policy="h2o", **SHORT, heavy_tokens=20, recent_tokens=20)
    before = cache.read(0).positions[0]
    cache.crop(100)
    after = cache.read(0).positions[0]
    assert after[after >= 0].tolist() == before[(before >= 0) & (before < 100)].tolist()
    generate(model, cache, {name: x[:, :120] for name, x in inputs.items()})


def test_a_crop_that_a_window_refuses_changes_no_row(device, torch_device):
    model = tiny("mistral", torch_device)
    cache, inputs = filled(model, device, "f16", (20, 90))
    fork = copy.deepcopy(cache)
    with pytest.raises(kvx.InvalidArgumentError, match="window of layer 0 has moved on"):
        cache.crop(-40)
    assert torch.equal(next_logits(model, cache, inputs), next_logits(model, fork, inputs))
