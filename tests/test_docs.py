"""The README's examples run and print what it says, and every link leads somewhere."""

import re

import pytest

from tests.nn.published import publish, tiny
from tests.processes import ROOT, output_of

pytestmark = pytest.mark.host
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def text_of(path):
    return path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("chip", "launches"), [("Ascend950PR_9599", "8 3"), ("Ascend910B4", "8 4")]
)
def test_the_readmes_examples(tmp_path, chip, launches):
    readme = text_of(ROOT / "README.md")
    examples = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    publish(tiny("qwen3_moe"), tmp_path / "Qwen/Qwen3-30B-A3B-FP8", "deepseek")
    script = f"""
        import contextlib, io
        import npu_double

        with contextlib.redirect_stdout(printed := io.StringIO()):
            exec({"".join(examples)!r})
        counts = []
        for function in mlp, torch.compile(mlp):
            function(x), npu_double.launches.clear(), npu_double.vendor_ops.clear(), function(x)
            counts.append(len(npu_double.launches) + len(npu_double.vendor_ops))
        print(*printed.getvalue().splitlines(), " ".join(map(str, counts)), sep="|")
    """
    promised = [re.findall(r"print.*  # (.*)", example)[0] for example in examples]
    assert output_of(script, tmp_path, NPU_DOUBLE_SOC=chip).split("|") == [*promised, launches]
    assert re.search(r"takes 8 launches\. .* for a 950, it takes 3\.", readme)


def test_both_readmes_give_the_same_commands_and_examples():
    def blocks(name):
        return [re.sub(r" +#.*", "", block) for block in text_of(ROOT / name).split("```")[1::2]]

    assert blocks("README.zh.md") == blocks("README.md") != []


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", text_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link(page):
    prose = "".join(text_of(page).split("```")[::2])
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_in(target)), (path, anchor)
