import re

import pytest


@pytest.mark.host
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_tosa_has_our_order_of_arithmetic(tmp_path, example, recipe):
    printed = example("export.py", "--recipe", recipe, "--out", tmp_path / "layer.mlir")
    assert "aten._scaled_mm.default" in printed
    tosa = (tmp_path / "layer.mlir").read_text()
    steps = re.findall(r"= tosa\.(?!const|reshape)(\w+) .* -> tensor<(?:1x)?16x48x(\w+)>", tosa)
    scalings = [("mul", "f32")] * (2 if recipe == "rowwise" else 1)  # two scalars fold into one
    assert steps == [("matmul", "f32"), *scalings, ("add", "f32"), ("cast", "bf16")]
