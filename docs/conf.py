"""Build the manual as a site: `make docs`.

The pages are plain Markdown, so what only the site needs is added here as they are read. The README
is the front page, and its links give the order of the others.
"""

import pkgutil
import re
import shutil
from inspect import isclass

project = html_title = "cmdpfast"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build", "src"]
myst_heading_anchors = 4
smartquotes = False

html_theme = "furo"
html_copy_source = html_show_copyright = False

default_role = "py:obj"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # the docstrings give types and shapes
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = napoleon_use_rtype = False  # types are prose, such as "(pairs,) array_like"
toc_object_entries_show_parents = "hide"

FOREIGN_BASES = "object, BaseException, str, tuple, Enum, Env"
"""Classes whose members are for others to document."""

LISTING = re.compile(r"^In `(cmdpfast[\w.]*)`: ([^.]*)\.$", re.MULTILINE)


def entries(listing):
    """A list of names in api.md as links, followed by their docstrings."""
    module, names = listing[1], re.findall(r"`(\w+)`", listing[2])
    links = ", ".join(f"{{py:obj}}`~{module}.{name}`" for name in names)
    lines = [f".. currentmodule:: {module}"]
    for name in names:
        if isclass(pkgutil.resolve_name(f"{module}:{name}")):
            options = f"   :members:\n   :inherited-members: {FOREIGN_BASES}"
            lines.append(f".. autoclass:: {name}\n{options}")
        else:
            lines.append(f".. autofunction:: {name}")
    return f"In `{module}`: {links}.\n\n```{{eval-rst}}\n" + "\n\n".join(lines) + "\n```"


def extend(_app, page, source):
    if page == root_doc:
        table = source[0].partition("## Documentation")[2]
        pages = dict.fromkeys(re.findall(r"\]\(([\w/-]+)\.md\)", table))
        source[0] += "\n```{toctree}\n:hidden:\n" + "\n".join(pages) + "\n```\n"
    elif page == "docs/api":
        source[0] = LISTING.sub(entries, source[0])


def hide_constructor(_app, kind, _name, value, _options, signature, _returns):
    """A class whose docstring lists no parameters is not one that users build."""
    hidden = signature and kind == "class" and "Parameters" not in value.__doc__
    return ("", None) if hidden else None


def skip_fields(_app, _kind, _name, member, *_):
    """A named tuple's fields have made-up docstrings."""
    return str(getattr(member, "__doc__", "")).startswith("Alias for field") or None


def add_index(app, error):
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", extend)
    app.connect("autodoc-process-signature", hide_constructor)
    app.connect("autodoc-skip-member", skip_fields)
    app.connect("build-finished", add_index)
