"""The run of `ddim-demo sample`: one or more ranks sample the seeds that an output lacks."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ddim_demo.diffusion.samplers import Sampler
from ddim_demo.diffusion.sampling import get_timesteps
from ddim_demo.evaluation.batch_sampling import sample_batch, split_seeds
from ddim_demo.evaluation.sample_output import PngOutput, create_output
from ddim_demo.evaluation.sample_record import SampleRecord
from ddim_demo.models.base import Model
from ddim_demo.utils.distributed import get_rank, get_world_size, run_on_rank_zero_and_broadcast
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_sentences, tr
from ddim_demo.utils.progress import make_progress_bar

WRITER_THREAD_COUNT = 4  # Each write waits for the disk, which would otherwise stall a GPU.


def write_samples(
    model: Model, sampler: Sampler, seeds: range, output_path: Path, progress_label: str | None
) -> int:
    """Write one sample per seed to `output_path`, keeping those that an earlier run wrote.

    If a process group is initialized, every rank must call this, and they split the batches.

    Args:
        model: The model to sample from.
        sampler: A built-in sampler.
        seeds: Consecutive seeds.
        output_path: An .npz file, or a directory for PNGs.
        progress_label: The label of the progress bar, or None for no bar.

    Returns:
        The number of samples that already existed.

    Raises:
        UserError: If the output has other content or is in use, or if a sample is not finite.
        OSError: If a write fails. The samples that were written are kept.
    """
    step_count = len(get_timesteps(sampler, model.schedule))
    output = create_output(output_path, SampleRecord.from_run(model, sampler, seeds))
    rank, world_size = get_rank(), get_world_size()
    if dist.is_initialized():
        _check_ranks_agree(output.record)
    with ExitStack() as stack:
        batches, existing_count = _open_output(output, stack)
        total_steps = len(seeds) * step_count
        progress_bar = make_progress_bar(
            progress_label or "",
            total_steps,
            enabled=bool(progress_label) and rank == 0,
            initial=total_steps - sum(map(len, batches)) * step_count,
        )

        def report_steps(count: int) -> None:
            # The other ranks are assumed to advance at the rate of this one.
            progress_bar.update(min(count * world_size, total_steps - progress_bar.n))

        try:
            with progress_bar:
                _write_batches(model, sampler, batches[rank::world_size], output, report_steps)
            if dist.is_initialized():
                dist.barrier()
            if rank == 0:
                _check_complete(output)
                output.finish()
        except OSError as error:
            hint = tr("Finished samples are kept. Run the same command again to resume.")
            raise OSError(join_sentences(str(error), hint)) from error
    return existing_count


def _check_ranks_agree(record: SampleRecord) -> None:
    """Raise on every rank if any differs, as a model file with unseeded weights would."""
    records: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(records, record)
    for rank, other_record in enumerate(records):
        if difference := records[0].describe_difference(other_record, can_extend=False):
            raise UserError(
                tr(
                    "Every rank needs the same model and settings, but rank {rank} has "
                    "{difference}.",
                    rank=rank,
                    difference=difference,
                )
            )


def _open_output(output: PngOutput, stack: ExitStack) -> tuple[list[range], int]:
    """Lock and prepare `output` on rank 0. Return the incomplete batches and the image count.

    A batch keeps its seeds when it is resumed, because rounding can depend on the batch.
    """

    def open_on_rank_zero() -> tuple[list[range], int]:
        stack.enter_context(output.lock())
        output.prepare()
        seeds = output.record.seeds
        batches = [batch for batch in split_seeds(seeds) if not all(map(output.has_image, batch))]
        return batches, sum(map(output.has_image, seeds))

    return run_on_rank_zero_and_broadcast(open_on_rank_zero)


def _write_batches(
    model: Model,
    sampler: Sampler,
    batches: Sequence[range],
    output: PngOutput,
    report_steps: Callable[[int], object],
) -> None:
    """Sample each batch while the previous one is written, so at most two are in memory."""
    pending_writes: list[Future[None]] = []
    with ThreadPoolExecutor(WRITER_THREAD_COUNT) as executor:
        for seeds in batches:
            batch = sample_batch(model, sampler, seeds, report_steps)
            _wait_for_writes(pending_writes)
            pending_writes = [
                executor.submit(output.write_image, seed, pixels)
                for seed, pixels in zip(seeds, batch.pixels, strict=True)
                if not output.has_image(seed)
            ]
        _wait_for_writes(pending_writes)


def _wait_for_writes(writes: Sequence[Future[None]]) -> None:
    for write in writes:
        write.result()  # Raises the write's exception.


def _check_complete(output: PngOutput) -> None:
    if missing_count := sum(not output.has_image(seed) for seed in output.record.seeds):
        raise UserError(
            tr(
                "{path} lacks {count} samples. All ranks must write to one shared file system. Run "
                "the same command again to resume.",
                path=output.directory,
                count=missing_count,
            )
        )
