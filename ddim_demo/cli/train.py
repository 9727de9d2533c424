"""The train command."""

import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ddim_demo.cli.console import print_message
from ddim_demo.cli.options import DeviceOption, LangOption, add_flags, expand_user_path
from ddim_demo.images.dataset import Dataset
from ddim_demo.training.loop import LOSS_PLOT_FILE, SAMPLE_GRID_FILE, sample_preview, train
from ddim_demo.training.settings import TrainingSettings
from ddim_demo.utils.atomic_write import write_atomically
from ddim_demo.utils.i18n import ENGLISH, tr
from ddim_demo.utils.progress import make_progress_bar

INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT, by shell convention.


def _run_training(
    # typer derives the argument and flag names from these parameter names.
    directory: Annotated[
        Path,
        typer.Argument(
            callback=expand_user_path,
            metavar="DIRECTORY",
            help="The training images, including subdirectories.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(
            callback=expand_user_path,
            help="The checkpoint directory. Run the same command again to resume.",
        ),
    ],
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            help="The model to fine-tune: a bundled model's name, a checkpoint directory or a "
            "Hugging Face Hub id.",
        ),
    ] = None,
    device: DeviceOption = None,
    lang: LangOption = ENGLISH,
    **setting_values: Any,
) -> None:
    """Train a diffusion model on a directory of images."""
    # Imported lazily, since matplotlib is slow to import.
    from ddim_demo.figures.static.training_plots import render_loss_curve, render_sample_grid

    torch.backends.cudnn.benchmark = True  # Every step has the same shapes.
    progress_bar = None
    settings = (
        TrainingSettings.from_fine_tuning_values(setting_values)
        if source
        else TrainingSettings.from_values(setting_values)
    )

    def print_summary(dataset: Dataset) -> None:
        print_message(dataset.describe(), lang)

    for progress in train(
        directory, out, settings, device, source, _catch_stop_signals, print_summary
    ):
        # Create the bar lazily: a resumed run starts above 0, and only rank 0 yields progress.
        if progress_bar is None:
            progress_bar = make_progress_bar(
                "train", 1, initial=progress.progress_fraction, delay=0
            )
        progress_bar.set_postfix_str(
            f"step {progress.step}, loss {progress.loss:.4f}", refresh=False
        )
        progress_bar.update(progress.progress_fraction - progress_bar.n)
        if progress.saved_losses:
            write_atomically(out / LOSS_PLOT_FILE, render_loss_curve(progress.saved_losses, lang))
            samples = sample_preview(out, device, is_final=progress.progress_fraction == 1)
            write_atomically(out / SAMPLE_GRID_FILE, render_sample_grid(samples))
    if progress_bar is None:
        return
    progress_bar.close()
    if progress.progress_fraction < 1:
        print_message(
            tr(
                "Stopped and saved at step {step}. Run the command again to resume.",
                step=progress.step,
            ),
            lang,
        )
        raise typer.Exit(INTERRUPTED_EXIT_CODE)
    print_message(
        tr(
            "Trained to step {step}. Try it: ddim-demo --model {out}",
            step=progress.step,
            out=_quote_path(out),
        ),
        lang,
    )


def _quote_path(path: Path) -> str:
    """Return `path` shell-quoted, in a form distinct from a bundled name, a Hub id or a flag."""
    return shlex.quote(path.as_posix() if path.is_absolute() else f"./{path.as_posix()}")


@contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets, so that training can save before it exits.

    A second signal of the same type goes to the previous handler, which interrupts immediately.
    """
    stop_event = threading.Event()
    previous_handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }

    def handle_signal(signal_number: int, _: object) -> None:
        stop_event.set()
        signal.signal(signal_number, previous_handlers[signal.Signals(signal_number)])

    for signal_number in previous_handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


train_command = add_flags(_run_training, TrainingSettings)
