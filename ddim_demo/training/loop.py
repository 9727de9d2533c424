"""The training loop: resume, take steps until the step or time limit, and save periodically."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Any

from torch import Tensor

from ddim_demo.diffusion.noise import noise
from ddim_demo.diffusion.samplers import DDIM
from ddim_demo.diffusion.sampling import final, sample
from ddim_demo.images.conversion import read_pixels
from ddim_demo.images.dataset import Dataset, read_dataset
from ddim_demo.models.checkpoint.io import open_checkpoint
from ddim_demo.models.checkpoint.paths import STATE_FILE, contains_checkpoint
from ddim_demo.models.checkpoint.resolve import locate_checkpoint
from ddim_demo.models.device import select_device
from ddim_demo.models.unet.config import UNetConfig
from ddim_demo.models.unet_model import load
from ddim_demo.training.batches import get_uncropped_shape
from ddim_demo.training.initialization import create_initial_network, extend_config
from ddim_demo.training.session import TrainingSession
from ddim_demo.training.settings import TrainingSettings
from ddim_demo.training.state import (
    LOCK_FILE,
    TrainingState,
    make_resume_mismatch_error,
    read_state,
)
from ddim_demo.training.trainer import Trainer
from ddim_demo.training.validation import validate_class_names, validate_contrast
from ddim_demo.utils.atomic_write import InputFile, check_writable
from ddim_demo.utils.directory_lock import lock_directory
from ddim_demo.utils.distributed import (
    get_rank,
    init_distributed,
    run_on_rank_zero_and_broadcast,
)
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr

LOSS_PLOT_FILE, SAMPLE_GRID_FILE = "loss.png", "samples.png"


@dataclass(frozen=True)
class TrainingProgress:
    """The status that `train` yields after each group of steps."""

    step: int  # Number of completed steps, including those of earlier sessions.
    progress_fraction: float  # In [0, 1].
    loss: float  # The loss of the latest step.
    saved_losses: list[float] | None  # The loss of every step, if a checkpoint was just saved.


def train(
    data_directory: Path,
    output_directory: Path,
    settings: TrainingSettings,
    device: str | None = None,
    source: str | None = None,
    catch_stop_signals: Callable[[], AbstractContextManager[Event]] = lambda: nullcontext(Event()),
    on_dataset: Callable[[Dataset], object] = lambda dataset: None,
) -> Iterator[TrainingProgress]:
    """Train or resume the model in `output_directory`, and save it at the end.

    Args:
        data_directory: Directory of training images, which is searched recursively.
        output_directory: A new or empty directory, or that of a run to resume.
        settings: Network, augmentation, optimizer and budget.
        device: Device name, or None for the best available.
        source: Model whose weights initialize a new run.
        catch_stop_signals: Entered just before the first step. Setting its event saves and stops.
        on_dataset: Called on rank 0 with the dataset, before the first step.

    Yields:
        The progress after each group of steps, on rank 0 only.

    Raises:
        UserError: If the inputs are invalid or differ from the saved run's, or training diverges.
    """
    with init_distributed(select_device(device)) as local_device, ExitStack() as exit_stack:
        run_on_rank_zero_and_broadcast(lambda: _check_output_directory(output_directory, settings))
        pretrained = open_checkpoint(locate_checkpoint(source)) if source else None
        config = (
            settings.resize_config(pretrained.unet_config.simplify())
            if pretrained
            else settings.build_unet_config()
        )
        dataset = _load_dataset(data_directory, settings, config)
        identity = settings.get_identity() | {
            "pictures": dataset.compute_fingerprint(),
            "from": pretrained.get_identity() if pretrained else None,
        }
        state = run_on_rank_zero_and_broadcast(
            lambda: _lock_and_read_state(output_directory, settings, exit_stack)
        )
        if state:
            _check_same_inputs(
                state["identity"], identity, data_directory, output_directory, config
            )
        if get_rank() == 0:
            on_dataset(dataset)

        config = extend_config(config, settings.mirror, dataset.labels)
        pretrained_network = pretrained.get_network() if pretrained else None
        network = create_initial_network(config, settings.seed, pretrained_network)
        schedule_config = (
            pretrained.schedule_config if pretrained else settings.build_schedule_config()
        )
        trainer = Trainer(settings, dataset, network, schedule_config, local_device)
        session = TrainingSession(trainer, output_directory, identity, state)
        stop_event = exit_stack.enter_context(catch_stop_signals())

        def get_status() -> tuple[float, float, bool]:
            """Return rank 0's elapsed seconds, its progress fraction and its stop request."""
            seconds, is_stopping = run_on_rank_zero_and_broadcast(
                lambda: (session.elapsed_seconds, stop_event.is_set())
            )
            return seconds, settings.compute_progress(len(session.losses), seconds), is_stopping

        elapsed_seconds, progress, _ = get_status()
        while progress < 1:
            session.take_steps(elapsed_seconds)
            elapsed_seconds, progress, is_stopping = get_status()
            if is_stopping or progress == 1:
                break
            if get_rank() == 0:
                losses = session.losses
                yield TrainingProgress(len(losses), progress, losses[-1], session.save_if_due())
        if get_rank() == 0:
            losses = session.losses
            yield TrainingProgress(len(losses), progress, losses[-1], session.save())


def sample_preview(checkpoint_directory: Path, device: str | None, is_final: bool) -> Tensor:
    """Sample images from a saved checkpoint with DDIM and seeds 0 to N − 1.

    Args:
        checkpoint_directory: The output directory of `train`.
        device: Device name, or None for the best available.
        is_final: Whether training has finished. Earlier previews use fewer images and steps.

    Returns:
        A batch (N, C, H, W) on the CPU.
    """
    model = load(checkpoint_directory, device, "float32")
    image_count, step_count = (32, 50) if is_final else (16, 10)
    return final(sample(model, noise(model, range(image_count)), DDIM(step_count))).cpu()


def _load_dataset(data_directory: Path, settings: TrainingSettings, config: UNetConfig) -> Dataset:
    stored_shape = get_uncropped_shape(config.shape, settings.crop)
    dataset = read_dataset(data_directory, stored_shape, settings.classes, contains_checkpoint)
    validate_class_names(data_directory, dataset.labels)
    validate_contrast(data_directory, dataset.images)
    if settings.focus:
        return replace(dataset, loss_weight_mask=read_pixels(settings.focus, config.shape))
    return dataset


def _check_output_directory(output_directory: Path, settings: TrainingSettings) -> None:
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(tr("--out must be a directory, but {out} is a file.", out=output_directory))
    input_files = [InputFile(settings.focus)] if settings.focus else []
    for file_name in (STATE_FILE, LOSS_PLOT_FILE, SAMPLE_GRID_FILE):
        check_writable(output_directory / file_name, input_files)


def _lock_and_read_state(
    output_directory: Path, settings: TrainingSettings, exit_stack: ExitStack
) -> TrainingState | None:
    """Lock `output_directory` until `exit_stack` closes, and return its saved state, if any."""
    busy_message = tr("Another training run is writing to {out}.", out=output_directory)
    exit_stack.enter_context(lock_directory(output_directory / LOCK_FILE, busy_message))
    return read_state(output_directory, settings)


def _check_same_inputs(
    saved_identity: dict[str, Any],
    current_identity: dict[str, Any],
    data_directory: Path,
    output_directory: Path,
    config: UNetConfig,
) -> None:
    """Check that a resumed run has the same pretrained model and dataset as the saved run."""
    if saved_identity.get("from") != current_identity["from"]:
        difference = tr("another --from") if saved_identity.get("from") else tr("no --from")
        raise make_resume_mismatch_error(output_directory, difference)
    if saved_identity["pictures"] != current_identity["pictures"]:
        # The fingerprint of version 0.1.0 includes images in other checkpoints' directories.
        legacy_dataset = read_dataset(
            data_directory, config.shape, False, lambda path: path == output_directory.resolve()
        )
        if saved_identity["pictures"] != legacy_dataset.compute_fingerprint():
            raise make_resume_mismatch_error(output_directory, tr("other images"))
