import subprocess
import sys

import pytest

PROGRAM = """
import sys
from finetune.cli import main
try:
    main()
finally:
    print("loaded:", sorted({"scipy", "torch"} & set(sys.modules)))
"""


@pytest.mark.parametrize("is_help, expected_status", [(True, 0), (False, 2)], ids=["help", "invalid_metric"])
def test_help_and_invalid_recipe_import_neither_scipy_nor_torch(make_recipe, tmp_path, is_help, expected_status):
    arguments = ["--help"] if is_help else ["train", make_recipe(), "train.metric=pearson", "--out", tmp_path / "run"]
    process = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True, check=False)
    assert process.returncode == expected_status
    assert is_help or "train.metric must be one of" in process.stderr
    assert process.stdout.endswith("loaded: []\n")
