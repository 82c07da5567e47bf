"""Sphinx configuration for one site of the README, the guides and the API reference.

Build it from the repository root, which is the source directory:

    sphinx-build -W -c docs . build/site
"""

import inspect
import pkgutil
import re
import shutil
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import FunctionType

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.addnodes import pending_xref

import pyg_textgnn

ROOT = Path(__file__).parents[1]
REFERENCE_DIRECTORY = ROOT / "docs" / "reference"
INTERNAL_PACKAGES = {"pyg_textgnn.cli", "pyg_textgnn.ops", "pyg_textgnn.settings"}

project = "pyg_textgnn"
release = pyg_textgnn.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "data/README.md", "docs/*.md", "docs/reference/**.rst"]
exclude_patterns = [".*", "build", "tests"]
myst_heading_anchors = 4
default_role = "literal"  # Docstrings quote code in single backticks.
autodoc_default_options = {"show-inheritance": True}
suppress_warnings = ["autosummary.import_cycle"]  # Summaries use fully qualified names.
autodoc_preserve_defaults = True
autosummary_generate = False
napoleon_use_ivar = True
python_use_unqualified_type_names = True
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"
html_math_renderer = "mathml"
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False


def find_public_modules(package):
    """Yield the modules below `package` that define `__all__`, and then `package` if it does."""
    for entry in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        if entry.name not in INTERNAL_PACKAGES and not entry.name.endswith("__main__"):
            yield from find_public_modules(import_module(entry.name))
    if hasattr(package, "__all__"):
        yield package


def list_members(cls):
    """Return the documented public methods and properties of `cls`, except those of third-party or internal
    bases.
    """
    member_types = FunctionType, classmethod, staticmethod, property, cached_property
    names = (
        name
        for base in cls.__mro__
        if base.__module__.startswith(project) and base.__module__.rpartition(".")[0] not in INTERNAL_PACKAGES
        for name, member in vars(base).items()
        if not name.startswith("_") and isinstance(member, member_types) and member.__doc__
    )
    return list(dict.fromkeys(names))


def write_page(path, title, *blocks):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join([f"{title}\n{'=' * len(title)}", *blocks]) + "\n", encoding="utf-8")


def write_object_page(module, name, value):
    directive = f".. auto{'class' if inspect.isclass(value) else 'function'}:: {name}"
    if inspect.isclass(value) and (members := list_members(value)):
        directive += f"\n   :members: {', '.join(members)}"
    path = REFERENCE_DIRECTORY / module.__name__ / f"{name}.rst"
    write_page(path, name, f".. currentmodule:: {module.__name__}", directive)


def write_reference_pages(app):
    """Write a page for each public module, and one for each class or function below its first exporter."""
    shutil.rmtree(REFERENCE_DIRECTORY, ignore_errors=True)
    qualified_names = {}
    for module in find_public_modules(pyg_textgnn):
        summary, toctree = [".. autosummary::", "   :nosignatures:", ""], [".. toctree::", "   :hidden:", ""]
        for name in module.__all__:
            value = getattr(module, name)
            if not (inspect.isclass(value) or inspect.isfunction(value)):
                continue
            if value not in qualified_names:
                qualified_names[value] = f"{module.__name__}.{name}"
                write_object_page(module, name, value)
                toctree.append(f"   {module.__name__}/{name}")
            summary.append(f"   ~{qualified_names[value]}")
        blocks = f".. automodule:: {module.__name__}", "\n".join(summary), "\n".join(toctree)
        write_page(
            REFERENCE_DIRECTORY / f"{module.__name__}.rst",
            module.__name__.removeprefix(f"{project}."),
            *blocks,
        )


def enable_suffix_references(app, doctree):
    """Resolve a reference such as :class:`TextGNN` in any package, as if it had a leading dot."""
    for node in doctree.findall(pending_xref):
        if node.get("refdomain") == "py" and node["reftype"] == "class" and node["reftarget"][0].isupper():
            node["refspecific"] = True


def append_navigation(app, document_name, source):
    """Add the sidebar to the README: the guides in the order of its table, and then any others."""
    if document_name != root_doc:
        return
    links = re.findall(r"(?m)^\| \[.*?\]\((docs/[\w-]+)\.md\)", source[0])
    guides = dict.fromkeys([*links, *(f"docs/{path.stem}" for path in sorted(ROOT.glob("docs/*.md")))])
    sections = {
        "Guides": guides,
        "API reference": ["docs/reference/*"],
        "Project": ["data/README", "CHANGELOG"],
    }
    for caption, pages in sections.items():
        source[0] += "\n".join(
            ["", "```{toctree}", ":hidden:", ":glob:", f":caption: {caption}", *pages, "```\n"]
        )


def render_mathml(translator, node):
    """Render an equation as MathML, so that the pages need no script from a CDN."""
    latex = node.astext().replace("\n\n", r" \\ ")
    translator.body.append(tex2mathml(latex, as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def write_index_page(app, exception):
    if exception is None and app.builder.name == "html":
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.add_html_math_renderer("mathml", (render_mathml, None), (render_mathml, None))
    app.connect("builder-inited", write_reference_pages)
    app.connect("source-read", append_navigation)
    app.connect("doctree-read", enable_suffix_references)
    app.connect("build-finished", write_index_page)
