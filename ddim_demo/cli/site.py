"""The `site` command."""

from pathlib import Path
from typing import Annotated

import typer

from ddim_demo.cli.console import print_message
from ddim_demo.cli.options import LangOption, ModelFlags, add_flags, expand_user_path
from ddim_demo.site.build import INDEX_FILE_NAME, build_site, check_output_directory
from ddim_demo.tabs import TABS
from ddim_demo.utils.i18n import ENGLISH, tr


def write_site(
    out: Annotated[Path, typer.Option(callback=expand_user_path, help="The output directory.")],
    model_flags: ModelFlags,
    seeds: Annotated[
        int, typer.Option(min=1, max=12, help="The number of seeds that each tab offers.")
    ] = 3,
    lang: LangOption = ENGLISH,
) -> None:
    """Build a static site with precomputed results."""
    check_output_directory(out)
    build_site(TABS, model_flags.load_model(), out, seeds, lang)
    print_message(tr("Wrote {path}", path=out / INDEX_FILE_NAME), lang)


site_command = add_flags(write_site)
