"""--config. tests/import has the rules of the file itself."""

import json
import re

from kvx_gen import ROOT, SMALL, manifest, refusal, run, succeed, write


def test_the_file_gives_a_library_and_flags_amend_it(tmp_path):
    config = write(tmp_path / "config.yaml", "compression: {quantization_bits: 4}")
    flags = (*SMALL, "--slack", "8", "--emit", "spec")
    wanted = succeed("--preset", "kvcachex", "--bits", "4", *flags)
    assert succeed("--config", config, *flags) == wanted
    succeed("--config", config, *SMALL, "--target", "vulkan-portable", "-o", tmp_path / "out")
    assert manifest(tmp_path / "out")["policy"] == "kvcachex"


def test_what_the_library_will_lack_is_a_warning(tmp_path):
    config = write(tmp_path / "config.yaml", "compression: {method: low_rank, enabeld: true}")
    misspelt, lacking = run("--config", config, *SMALL, "--emit", "spec").stderr.splitlines()
    assert misspelt.endswith("did you mean compression.enabled?")
    assert "compression.method is low_rank" in lacking


def test_mistakes_are_named(tmp_path):
    config = write(tmp_path / "config.yaml", "")
    assert "--config: the model's geometry" in refusal("--config", config, "--emit", "spec")
    assert "--config" in refusal("--preset", "kivi", "--emit", "config")
    assert "missing.yaml" in refusal("--config", tmp_path / "missing.yaml", "--emit", "config")


def test_the_docs_give_every_key_with_its_shipped_value(tmp_path):
    resolved = json.loads(succeed("--config", write(tmp_path / "c.yaml", ""), "--emit", "config"))
    page = (ROOT / "docs/kvcachex.md").read_text()
    documented = {}
    for section, table in re.findall(r"^### `(\w+)`\n(.*?)(?=^#)", page, re.M | re.S):
        for key, value in re.findall(r"^\| `(\w+)` \| `(.*?)` \|", table, re.M):
            documented[f"{section}.{key}"] = value
    shipped = resolved["values"].items()
    assert documented == {name: json.dumps(value).replace('"', "") for name, value in shipped}
