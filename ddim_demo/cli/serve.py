"""The default command, which serves the page."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ddim_demo.api.quality import make_reference_reader
from ddim_demo.cli.model_file import is_model_file, load_model_flag
from ddim_demo.cli.options import (
    MODEL_HELP,
    DeviceOption,
    NullLabelOption,
    PrecisionOption,
    PredictionOption,
    ScheduleOption,
    make_lang_option,
)
from ddim_demo.models.checkpoint.resolve import (
    DEFAULT_MENU,
    get_public_name,
    lacks_scheduler_config,
)
from ddim_demo.models.checkpoint.scheduler_config import NO_OVERRIDES, CheckpointOverrides
from ddim_demo.serving.address import check_bindable, format_url_host
from ddim_demo.serving.context import DEFAULT_REMOTE_MAX_CALLS, LOOPBACK_HOSTS, ServerContext
from ddim_demo.tabs import TABS
from ddim_demo.tabs.context import TabContext
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.proxy_environment import prepare_proxies


def serve_page(
    context: typer.Context,
    model: Annotated[
        list[str] | None,
        typer.Option(
            envvar="DDIM_DEMO_MODELS",
            help=f"{MODEL_HELP} Repeat the flag for more models in the menu.",
            show_default=", ".join(DEFAULT_MENU),
        ),
    ] = None,
    schedule: ScheduleOption = None,
    prediction: PredictionOption = None,
    null_label: NullLabelOption = None,
    device: DeviceOption = None,
    precision: PrecisionOption = "auto",
    max_calls: Annotated[
        int | None,
        typer.Option(
            envvar="DDIM_DEMO_MAX_CALLS",
            min=1,
            help="The maximum network evaluations (NFE) per request, for every client.",
            show_default=f"{DEFAULT_REMOTE_MAX_CALLS} for remote clients, no limit for local ones",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="A directory of reference images for the first model. The Quality tab shows 12 "
            "of them to every client."
        ),
    ] = None,
    lang: Annotated[
        str | None, make_lang_option("the browser's language", envvar="DDIM_DEMO_LANG")
    ] = None,
    browser: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    server_name: Annotated[
        str,
        typer.Option(
            "--host",
            envvar="GRADIO_SERVER_NAME",
            help="The address to listen on. 0.0.0.0 lets other machines connect.",
        ),
    ] = "127.0.0.1",
    server_port: Annotated[
        int | None,
        typer.Option(
            "--port",
            min=1,
            max=65535,
            help="The port to listen on.",
            show_default="the first free one from GRADIO_SERVER_PORT, or from 7860",
        ),
    ] = None,
    share: Annotated[
        bool,
        typer.Option("--share", help="Open a public gradio.live link, which anyone can use."),
    ] = False,
) -> None:
    """See and teach how DDIM differs from DDPM.

    Without a command, serve the interactive page. Each tab's command exports its figure.
    """
    if context.invoked_subcommand is not None:
        # The subcommand would silently ignore an option that precedes it.
        if any(_is_from_command_line(context, name) for name in context.params):
            raise UserError(
                tr(
                    "Options must come after the command '{command}'.",
                    command=context.invoked_subcommand,
                )
            )
        return
    check_bindable(server_name, server_port)
    prepare_proxies(server_name)
    sources = model or DEFAULT_MENU
    if not _is_from_command_line(context, "model"):
        for source in sources:
            get_public_name(source)  # Rejects Python code that the environment variable names.
    overrides = _assign_overrides(sources, schedule, prediction, null_label)
    # The other models are loaded on first use.
    loaded_models = {
        source: load_model_flag(source, device, precision, overrides[source])
        for source in sources
        if is_model_file(source) or overrides[source] != NO_OVERRIDES
    }
    server_context = ServerContext(
        [loaded_models.get(source, source) for source in sources], device, precision, max_calls
    )
    tab_context = TabContext(
        read_reference_grid=make_reference_reader(data, server_context.models.names[0])
    )
    first_tab = next(iter(TABS.values()))
    is_local = server_name.strip("[]") in LOOPBACK_HOSTS and not share

    def prepare_first_tab() -> None:
        server_context.start_warmup(
            lambda model: first_tab.from_values({}, model.schedule.T).make_jobs(model), is_local
        )

    # Gradio takes seconds to import, and the first model loads meanwhile.
    from ddim_demo.web import server

    server.serve(
        server_context,
        tab_context,
        browser,
        lang,
        share=share,
        server_name=format_url_host(server_name),
        server_port=server_port,
        # A warm-up during the launch would compete with it and inflate the measured run times.
        on_ready=prepare_first_tab,
    )


def _is_from_command_line(context: typer.Context, parameter: str) -> bool:
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "COMMANDLINE"


def _assign_overrides(
    sources: Sequence[str], schedule: str | None, prediction: str | None, null_label: int | None
) -> dict[str, CheckpointOverrides]:
    """Return the overrides of each of `sources`.

    `schedule` and `prediction` apply to a single model, or else to each checkpoint without a
    scheduler config. `null_label` applies to the first model.
    """
    overrides = dict.fromkeys(sources, NO_OVERRIDES)
    if schedule or prediction:
        targets = [
            source
            for source in sources
            if len(sources) == 1 or (not is_model_file(source) and lacks_scheduler_config(source))
        ]
        if not targets:
            raise UserError(
                tr(
                    "--schedule and --prediction require a single --model, or a --model that has "
                    "no scheduler config."
                )
            )
        overrides |= dict.fromkeys(targets, CheckpointOverrides(schedule, prediction))
    overrides[sources[0]] = replace(overrides[sources[0]], null_label=null_label)
    return overrides
