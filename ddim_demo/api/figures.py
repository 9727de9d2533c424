"""`dd.compare` and `dd.figure`, which compute a figure without a server."""

import io
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from ddim_demo.diffusion.denoiser import check_batch, check_pixel_range
from ddim_demo.diffusion.samplers import Sampler
from ddim_demo.figures.export import Figure
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.images.conversion import read_image_file, read_pixels
from ddim_demo.images.sources import EmbeddedImage, is_file_name
from ddim_demo.models.base import Model
from ddim_demo.models.guided import resolve_guidance
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.tabs import TABS
from ddim_demo.tabs.base import Tab
from ddim_demo.tabs.sampler_comparison import SamplerComparison
from ddim_demo.utils.atomic_write import Input, InputFile
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import ENGLISH, tr, translate
from ddim_demo.utils.progress import make_progress_bar
from ddim_demo.utils.validation import check_choice, quote_value


def compare(
    model: Model,
    samplers: Mapping[str, Sampler],
    *,
    lang: str = ENGLISH,
    progress: bool = True,
    **settings: Any,
) -> Figure:
    """Run several samplers from the same x_T, and show their trajectories side by side.

    Args:
        model: A model from `dd.load`, `dd.wrap` or `dd.guided`, whose samples are images.
        samplers: One to six sampler instances by display name, such as `{"DDIM": dd.DDIM(20)}`.
            A name is one line of at most 60 characters. A custom sampler is deep-copied for the
            run, so it may keep state.
        lang: The figure's language, as a tag such as "en" or "zh-CN".
        progress: Whether to show a progress bar when the run takes more than two seconds.
        **settings: Any of these settings of the Compare tab.

            - `seed`: The seed of x_T, in [0, 2³² − 1]. Defaults to 0.
            - `noise_seed`: The seed of the per-step noise. Defaults to `seed`.
            - `frames`: The number of images in each gallery row, in [2, 16]. Defaults to 8.
            - `show_eps`: Whether to show the predicted noise ε̂. Defaults to False.

    Returns:
        A figure, which a notebook displays with a player. `figure.save(path)` writes it as PNG,
        PDF, SVG, GIF, HTML or NPZ, according to the suffix.

    Raises:
        ValueError: If `model` is not an image model, or a sampler, a setting or `lang` is invalid.

    Example:
        ```python
        dd.compare(model, {"DDPM": dd.DDPM(100), "DDIM": dd.DDIM(20)}, seed=3).save("compare.pdf")
        ```
    """
    model = validate_image_model(model)
    return compute_figure(
        SamplerComparison.from_samplers(samplers, settings, model),
        model,
        ExportOptions.from_values(lang=lang),
        progress,
    )


def figure(
    tab: str,
    model: Model | None = None,
    *,
    lang: str = ENGLISH,
    progress: bool = True,
    **settings: Any,
) -> Figure:
    """Compute the figure of one tab, as the command of the same name does.

    Args:
        tab: The command's name: "compare", "invert", "edit", "interpolate", "quality", "sweep",
            "paths", "noising", "step", "puzzles", "markov", "beyond" or "mistakes".
        model: A model from `dd.load` or `dd.wrap`, whose samples are images. To select a class,
            pass a model from `dd.guided`. Every tab requires one except "paths", which samples a
            2-D Gaussian mixture and ignores an image model.
        lang: The figure's language, as a tag such as "en" or "zh-CN".
        progress: Whether to show a progress bar when the run takes more than two seconds.
        **settings: The tab's settings, named like its flags with `_` for `-`. `ddim-demo TAB
            --help` lists them. An image setting, such as `picture`, takes a path, an example such
            as "sample:3" or "shape:heart", a Pillow image, or a tensor of shape (C, H, W) or
            (1, C, H, W) in [−1, 1]. A latent is decoded first. `mask` also takes a bool tensor of
            shape (H, W).

    Returns:
        A figure, which a notebook displays inline. `figure.save(path)` writes it as PNG, PDF, SVG,
        HTML or NPZ, or as GIF if the tab has a player, and never overwrites an input image.

    Raises:
        ValueError: If `tab`, a setting or `lang` is invalid, an image cannot be read, or the tab
            cannot use `model`.

    Example:
        ```python
        dd.figure("invert", model, picture="face.png", steps=10).save("invert.html")
        ```
    """
    check_choice("tab", tab, TABS)
    tab_class, image_model = TABS[tab], None
    inputs: list[Input] = []
    if tab_class.uses_network:
        image_model = validate_image_model(model)
        for name in settings.keys() & tab_class.list_image_settings():
            inputs += _list_source_files(settings[name])
            settings[name] = _convert_image_setting(name, settings[name], image_model)
    elif model is not None and not (isinstance(model, Model) and _has_image_shape(model)):
        # An image model is accepted, so that a loop can pass one model to every tab.
        raise UserError(
            tr(
                "The tab {tab!r} samples its own Gaussian mixture and cannot use model={model}. "
                "Omit model and set shape= or marks=, or run your model with dd.sample.",
                tab=tab,
                model=model.name if isinstance(model, Model) else type(model).__name__,
            )
        )
    return compute_figure(
        *tab_class.bind_model(settings, image_model),
        ExportOptions.from_values(lang=lang),
        progress,
        inputs,
    )


def compute_figure(
    tab: Tab,
    model: Model,
    export_options: ExportOptions,
    progress: bool,
    inputs: Iterable[Input] = (),
) -> Figure:
    """Run the jobs of `tab` on `model`, and build the figure from their results.

    Args:
        tab: The validated settings.
        model: The model that `Tab.bind_model` returned.
        export_options: The options to store in the figure's record.
        progress: Whether to show a progress bar.
        inputs: Files that `Figure.save` must not overwrite, in addition to the tab's inputs.
    """
    updates = JobQueue().stream_updates(model, tab.make_jobs(model))
    label = translate(tab.label, export_options.lang)
    with closing(updates), make_progress_bar(label, 1, progress) as progress_bar:
        for update in updates:
            progress_bar.update(update.progress_fraction - progress_bar.n)
    result = tab.build_figure(model, update.results).with_options(export_options)
    return replace(result, inputs=(*inputs, *result.inputs))


def validate_image_model(model: object) -> Model:
    """Return `model`, with a default class selected if it requires one.

    Raises:
        UserError: If `model` is not a `Model` of images.
    """
    if not isinstance(model, Model):
        raise UserError(
            tr(
                "model must come from dd.load or dd.wrap, got {model}.",
                model=quote_value(model),
            )
        )
    check_image_model(model)
    return resolve_guidance(model, None, None)


def check_image_model(model: Model) -> None:
    """Raise `UserError` unless the samples of `model` can be displayed."""
    if not _has_image_shape(model):
        raise UserError(
            tr(
                "To display images, model.shape must be (1 or 3, H, W), or (C, H, W) with decode= "
                "in dd.wrap. Got {shape} for {name}. dd.sample accepts any shape.",
                name=model.name,
                shape=model.shape,
            )
        )


def _has_image_shape(model: Model) -> bool:
    return len(model.shape) == 3 and model.image_shape[0] in (1, 3)


def _list_source_files(image: object) -> list[Input]:
    """Return the file of an image argument, if it is a path or a Pillow image opened from one."""
    if isinstance(image, Image.Image):
        file_name = getattr(image, "filename", "")
        return [InputFile(os.fsdecode(file_name))] if file_name else []
    return [InputFile(str(image))] if is_file_name(image) else []


def _convert_to_pixels(name: str, x: Tensor, model: Model) -> Tensor:
    """Convert a boolean mask, an image or a latent to a batch of `model.image_shape`."""
    if x.dtype == torch.bool and x.shape == model.image_shape[1:]:
        x = x.expand(model.image_shape) * 2.0 - 1
    x = x[None] if x.ndim == 3 else x
    if x.shape[1:] == model.shape != model.image_shape:
        x = model.decode(x)
    check_batch(model.image_shape, x, name)
    check_pixel_range(x, name)
    return x.detach()


def _convert_image_setting(name: str, value: object, model: Model) -> object:
    """Convert a tensor, a Pillow image or a path to an `EmbeddedImage`. Return others unchanged."""
    if isinstance(value, Tensor):
        return EmbeddedImage.from_tensor(_convert_to_pixels(name, value, model))
    if isinstance(value, Image.Image):
        pil_image = ImageOps.exif_transpose(value)
        if pil_image.has_transparency_data:
            pil_image = pil_image.convert("RGBA")
        # TIFF preserves every Pillow mode and the color profile.
        pil_image.save(file := io.BytesIO(), "TIFF")
        file.seek(0)
        return EmbeddedImage.from_tensor(read_image_file(file, name, model.image_shape))
    if is_file_name(value):
        return EmbeddedImage.from_tensor(read_pixels(str(value), model.image_shape))
    return value
