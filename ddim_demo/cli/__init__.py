"""The `ddim-demo` command line."""

import sys

import typer

from ddim_demo.cli.figures import make_figure_command
from ddim_demo.cli.process import configure_process
from ddim_demo.cli.quality import quality_command
from ddim_demo.cli.redo import redo_command
from ddim_demo.cli.sample import sample_command
from ddim_demo.cli.serve import serve_page
from ddim_demo.cli.site import site_command
from ddim_demo.cli.train import train_command
from ddim_demo.tabs import TABS, Quality
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import ENGLISH, tr, translate

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.callback(invoke_without_command=True)(serve_page)
for name, tab_class in TABS.items():
    app.command(name)(quality_command if tab_class is Quality else make_figure_command(tab_class))
app.command("redo")(redo_command)
app.command("sample")(sample_command)
app.command("site")(site_command)
app.command("train")(train_command)


def main() -> None:
    """Run the command, and report a `UserError` or an `OSError` without a traceback."""
    configure_process()
    cli_state = {"lang": ENGLISH}  # The callback of --lang updates it.
    try:
        app(prog_name="ddim-demo", obj=cli_state)
    except (UserError, OSError) as error:
        sys.exit(translate(tr("Error: {cause}", cause=str(error)), cli_state["lang"]))
