import multiprocessing
import re
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def make_page_param(page):
    downloads = "sentence-transformers/" in "".join(extract_python_blocks(page))
    return pytest.param(page, marks=[pytest.mark.hub] if downloads else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", list(map(make_page_param, filter(extract_python_blocks, PAGES))), ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    (tmp_path / "page.py").write_text("\n".join(extract_python_blocks(page)), encoding="utf-8")
    # A fork server imports torch once for all pages, and each page still gets a process of its own.
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["pyg_textgnn.estimators"])
    script = f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path('page.py', run_name='__main__')"
    process = context.Process(target=exec, args=(script,))
    process.start()
    process.join()
    assert process.exitcode == 0, "the page's traceback is on stderr"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_ci_runs_the_readme_test_command():
    (command,) = re.findall(r"^python3.*pytest$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text()
