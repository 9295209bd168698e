# mypy: ignore-errors
# lit defines `config` and `lit_config`.
from pathlib import Path

import lit.formats

config.name = "codegen"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = lit_config.params["output"]
