"""Generate docs/api.md from the docstrings of the public names, with griffe2md:

python -m tools.api_reference
"""

import inspect
import re
from pathlib import Path

import griffe
import griffe2md
from jinja2 import ChoiceLoader, DictLoader, Environment

import ddim_demo
from ddim_demo.diffusion.samplers import StepInput
from ddim_demo.figures.export import Figure

REPOSITORY_ROOT = Path(__file__).parents[1]
REFERENCE_PATH = REPOSITORY_ROOT / "docs/api.md"
INTRODUCTION = """\
<!-- Generated from the docstrings by `make docs`. Do not edit. -->

# API reference

The names of `import ddim_demo as dd`, and two types that it passes to your code: `Figure` and
`StepInput`. [Python](python.md) has examples. `UserError` and `ImageDecodeError` are subclasses of
`ValueError`. A `Denoiser` is any model: an object with `schedule`, `shape`, `device` and a call
that returns ε̂.
"""

UNEXPORTED_TYPES = {"Figure": Figure, "StepInput": StepInput}
PUBLIC_MEMBERS = {  # All other members of the classes are internal.
    "Figure": ("save",),
    "Model": ("__call__", "decode", "encode", "image_shape", "in_float32", "overrides", "shared"),
    "Schedule": (
        *("linear", "scaled_linear", "cosine", "sigmoid", "laplace", "flow"),
        *("alpha_bar", "snr", "levels", "add_noise", "x0_from_eps", "eps_from_x0"),
    ),
}
INTERNAL_CONSTRUCTORS = ("Figure", "Model")

CONFIG = {
    "filters": ["!."],  # `render_entry` is called for each public member instead.
    "line_length": 100,
    "show_bases": False,
    "summary": False,
}
# griffe2md links every type and attribute to an anchor that only a MkDocs site resolves. It also
# leaves a parameter's nested list unindented, and renders `**settings` as emphasis.
TEMPLATE_OVERRIDES = {
    "expression.md.jinja": "{{ expression }}",
    "docstring/parameters.md.jinja": (
        "**Parameters:**\n{% for parameter in section.value %}\n- `{{ parameter.name }}`"
        " (`{{ parameter.annotation }}`) – {{ parameter.description | indent(2) }}{% endfor %}"
    ),
    "docstring/attributes.md.jinja": (
        "**Attributes:**\n{% for attribute in section.value %}\n"
        "- `{{ attribute.name }}` – {{ attribute.description | indent(2) }}{% endfor %}"
    ),
    "docstring/admonition.md.jinja": "**{{ section.title }}:**\n\n{{ section.value.contents }}",
}


def substitute_default_values(definition: griffe.Object, runtime_object: object) -> None:
    """Replace each default in `definition` with its value, in place of a constant's name."""
    if isinstance(definition, griffe.Function | griffe.Class) and callable(runtime_object):
        for name, parameter in inspect.signature(runtime_object).parameters.items():
            if parameter.default is not parameter.empty:
                definition.parameters[name].default = repr(parameter.default)


def render_entry(
    environment: Environment, name: str, definition: griffe.Object, runtime_object: object
) -> str:
    """Return the Markdown section of one class, function, method or property."""
    if not definition.docstring:
        raise ValueError(f"{name} is public, but {definition.path} has no docstring.")
    substitute_default_values(definition, runtime_object)
    config = CONFIG | {"merge_init_into_class": name not in INTERNAL_CONSTRUCTORS}
    context = griffe2md.prepare_context(definition, config)  # type: ignore[arg-type]
    markdown = environment.get_template(f"{definition.kind.value}.md.jinja").render(**context)
    body = markdown.strip().partition("\n")[2]  # The first line is a heading with the module path.
    # "class" gives `Figure` and `figure` different anchors.
    heading = "###" if "." in name else "## class" if definition.is_class else "##"
    return f"{heading} `{name}`\n{body}"


def render_reference() -> str:
    """Return the content of docs/api.md."""
    package = griffe.load(
        "ddim_demo",
        search_paths=[REPOSITORY_ROOT],
        docstring_parser="google",
        # Each "Returns" section is one paragraph, which may contain colons.
        docstring_options={"returns_multiple_items": False, "returns_named_value": False},
    )
    environment = griffe2md.prepare_env()
    assert environment.loader
    environment.loader = ChoiceLoader([DictLoader(TEMPLATE_OVERRIDES), environment.loader])
    objects = {name: getattr(ddim_demo, name) for name in ddim_demo.__all__} | UNEXPORTED_TYPES
    index_rows, sections = [], []
    for name in sorted(objects, key=str.lower):
        definition = package[f"{objects[name].__module__.removeprefix('ddim_demo.')}.{name}"]
        sections.append(render_entry(environment, name, definition, objects[name]))
        prefix = "class-" if definition.is_class else ""
        summary = definition.docstring.value.partition("\n")[0]
        index_rows.append(f"| [`{name}`](#{prefix}{name.lower()}) | {summary} |")
        for member in PUBLIC_MEMBERS.get(name, ()):
            runtime_member = getattr(objects[name], member)
            sections.append(
                render_entry(environment, f"{name}.{member}", definition[member], runtime_member)
            )
    index = "\n".join(["| Name | Summary |", "|---|---|", *index_rows])
    markdown = "\n\n".join([INTRODUCTION, index, *sections])
    return re.sub(r"\n{3,}", "\n\n", re.sub(r" +\n", "\n", markdown)).strip() + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), "utf-8", newline="\n")
