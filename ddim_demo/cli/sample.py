"""The `sample` command, which writes many samples to a directory of PNGs or an .npz file."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from ddim_demo.api.figures import check_image_model
from ddim_demo.cli.console import print_message
from ddim_demo.cli.options import LangOption, ModelFlags, add_flags, expand_user_path, format_flag
from ddim_demo.diffusion.noise import MAX_SEED
from ddim_demo.diffusion.samplers import Sampler, Variance
from ddim_demo.diffusion.schedule import Spacing
from ddim_demo.evaluation.sample_writer import write_samples
from ddim_demo.figures.export import FORMATS, get_export_format
from ddim_demo.jobs.custom_samplers import filter_sampler_options
from ddim_demo.models.device import select_device
from ddim_demo.tabs.quality import QUALITY_SAMPLERS
from ddim_demo.utils.distributed import get_rank, init_distributed
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import ENGLISH, join_sentences, tr, translate
from ddim_demo.utils.validation import (
    ParameterError,
    check_choice,
    check_integer,
    reraise_as_parameter_error,
)

DEFAULT_COUNT, MAX_COUNT = 64, 1_000_000
SAMPLER_DEFAULT = "the sampler's own"
# A rank waits for the slowest one to finish, which takes long if their devices differ.
RANK_TIMEOUT = timedelta(days=7)


def _run_sampling(
    out: Annotated[
        Path,
        typer.Option(
            callback=expand_user_path,
            help="A directory for PNGs named by seed, or an .npz file with arr_0 as uint8 "
            "(N, H, W, C). Run the same command again to resume.",
        ),
    ],
    model_flags: ModelFlags,
    count: Annotated[int, typer.Option(help="The number of samples.")] = DEFAULT_COUNT,
    first_seed: Annotated[int, typer.Option(help="The first of --count consecutive seeds.")] = 0,
    sampler: Annotated[
        str, typer.Option(help=f"The sampler: {', '.join(QUALITY_SAMPLERS)}.")
    ] = "ddim",
    steps: Annotated[
        int | None, typer.Option(help="The step count.", show_default=SAMPLER_DEFAULT)
    ] = None,
    spacing: Annotated[
        Spacing | None, typer.Option(help="The timestep spacing.", show_default=SAMPLER_DEFAULT)
    ] = None,
    eta: Annotated[
        float | None, typer.Option(help="DDIM's η, in [0, 1].", show_default="0")
    ] = None,
    variance: Annotated[
        Variance | None, typer.Option(help="DDPM's variance.", show_default="small")
    ] = None,
    clip: Annotated[bool, typer.Option("--clip", help="Clamp x̂₀ to [−1, 1].")] = False,
    lang: LangOption = ENGLISH,
) -> None:
    """Write many samples, for an evaluator or a dataset.

    Under torchrun, the ranks split the seeds.
    """
    _check_output_suffix(out)
    with reraise_as_parameter_error("count", count):
        check_integer("count", count, 1, MAX_COUNT)
    with reraise_as_parameter_error("first_seed", first_seed):
        check_integer("first_seed", first_seed, 0, MAX_SEED - count + 1)
    options = {"steps": steps, "spacing": spacing, "eta": eta, "variance": variance, "clip": clip}
    selected_sampler = _build_sampler(sampler, options)
    # This selects the rank's GPU as the current one, also for the function of a model file.
    with init_distributed(select_device(model_flags.device), RANK_TIMEOUT) as device:
        if model_flags.device:
            model_flags = replace(model_flags, device=str(device))
        model = model_flags.load_model(needs_label=True)
        check_image_model(model)
        T = model.schedule.T
        step_count = min(selected_sampler.steps or T, T) if steps is None else steps
        with reraise_as_parameter_error("steps", steps):
            check_integer("steps", step_count, 1, T)
        selected_sampler = _build_sampler(sampler, options | {"steps": step_count})
        is_rank_zero = get_rank() == 0
        if is_rank_zero:
            print_message(model.describe(), lang)
        seeds = range(first_seed, first_seed + count)
        progress_label = translate(tr("Sampling"), lang)
        existing_count = write_samples(model, selected_sampler, seeds, out, progress_label)
    if is_rank_zero:
        summary = tr(
            "{path} holds the samples of seeds {first} to {last}.",
            path=out,
            first=seeds[0],
            last=seeds[-1],
        )
        resumed = tr("Kept from an earlier run: {count}.", count=existing_count)
        print_message(join_sentences(summary, resumed if existing_count else ""), lang)


def _check_output_suffix(output_path: Path) -> None:
    """Reject a figure's file name, which would otherwise become the name of a directory."""
    suffix = get_export_format(output_path)
    if suffix != "npz" and suffix in FORMATS and not output_path.is_dir():
        message = tr("sample writes a directory of PNGs or an .npz file.")
        raise ParameterError(message, "out", output_path)


def _build_sampler(sampler_key: str, options: dict[str, Any]) -> Sampler:
    """Construct a built-in sampler from the `options` that are not None."""
    with reraise_as_parameter_error("sampler", sampler_key):
        check_choice("sampler", sampler_key, QUALITY_SAMPLERS)
    _, factory = QUALITY_SAMPLERS[sampler_key]
    provided_options = {name: value for name, value in options.items() if value is not None}
    for name in provided_options.keys() - filter_sampler_options(factory, provided_options):
        raise UserError(
            tr(
                "{flag} does not apply to --sampler {sampler}.",
                flag=format_flag(name),
                sampler=sampler_key,
            )
        )
    with reraise_as_parameter_error("eta", options["eta"]):  # typer has validated the others.
        return factory(**provided_options)


sample_command = add_flags(_run_sampling)
