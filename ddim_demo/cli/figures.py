"""The command of each tab."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ddim_demo.api.figures import compute_figure
from ddim_demo.cli.console import print_message
from ddim_demo.cli.options import (
    ExportFlags,
    ModelFlags,
    OutOption,
    add_flags,
    expand_user_path,
)
from ddim_demo.figures.export import Figure, get_export_format
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.images.conversion import read_pixels
from ddim_demo.images.sources import EmbeddedImage, is_file_name
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import Tab
from ddim_demo.utils.atomic_write import Input, InputFile, check_writable
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import reraise_as_parameter_error


def make_figure_command(tab_class: type[Tab]) -> Callable[..., None]:
    """Return the command that writes the figure of `tab_class`, with a flag for each setting."""

    def run_with_model(
        out: OutOption, model_flags: ModelFlags, export_flags: ExportFlags, **values: Any
    ) -> None:
        image_paths = {
            name: expand_user_path(values[name])
            for name in tab_class.list_image_settings()
            if is_file_name(values.get(name))
        }
        export_options = export_flags.apply_to(ExportOptions())
        inputs = [InputFile(path) for path in image_paths.values()]
        check_output_path(out, tab_class, inputs)
        model = model_flags.load_model()
        for name, path in image_paths.items():
            with reraise_as_parameter_error(name, path):
                values[name] = EmbeddedImage.from_tensor(read_pixels(path, model.image_shape))
        write_figure(*tab_class.bind_model(values, model), out, export_options, inputs)

    def run_without_model(out: OutOption, export_flags: ExportFlags, **values: Any) -> None:
        check_output_path(out, tab_class, inputs=[])
        write_figure(
            *tab_class.bind_model(values, None), out, export_flags.apply_to(ExportOptions())
        )

    command = run_with_model if tab_class.uses_network else run_without_model
    command.__doc__ = tab_class.__doc__
    return add_flags(command, tab_class)


def check_output_path(output_path: Path, tab_class: type[Tab], inputs: Sequence[Input]) -> None:
    """Reject an --out that is one of `inputs`, has an unsupported suffix or is not writable."""
    with reraise_as_parameter_error("out", output_path):
        check_writable(output_path, inputs)
        tab_class.check_format(get_export_format(output_path))


def write_figure(
    tab: Tab,
    model: Model,
    output_path: Path,
    export_options: ExportOptions,
    inputs: Sequence[Input] = (),
) -> Figure:
    """Compute the figure of `tab`, save it to `output_path`, print that path, and return it."""
    check_output_path(output_path, type(tab), tab.list_inputs(model))
    figure = compute_figure(tab, model, export_options, progress=True, inputs=inputs)
    figure.save(output_path)
    print_message(tr("Wrote {path}", path=output_path), export_options.lang)
    return figure
