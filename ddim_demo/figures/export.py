"""Export of a finished scene to a file."""

import base64
import io
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.figures.csv_export import format_csv
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.figures.fonts import make_font_css
from ddim_demo.figures.latent_decoding import DecodeStates, decode_panel_rows, decode_scene
from ddim_demo.figures.record import PNG_KEY, Record
from ddim_demo.figures.scene import Scene
from ddim_demo.figures.style import DARK, LIGHT
from ddim_demo.figures.viewer.document import to_html, wrap_in_iframe
from ddim_demo.jobs.base import Results
from ddim_demo.utils.atomic_write import Input, check_writable, write_atomically
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr, translate
from ddim_demo.utils.validation import ParameterError, check_choice

FORMATS = ("png", "pdf", "svg", "gif", "html", "npz", "csv")


def list_export_formats(has_player: bool, has_curves: bool) -> list[str]:
    """Return the available formats. A GIF requires a player, and a CSV requires curves."""
    availability = {"gif": has_player, "csv": has_curves}
    return [format for format in FORMATS if availability.get(format, True)]


def get_export_format(path: Path) -> str:
    """Return the lowercase suffix of `path`, without the dot."""
    return path.suffix.lower().removeprefix(".")


@dataclass(frozen=True, repr=False)
class Figure:
    """A finished result, which can be saved in any export format or displayed in a notebook.

    The methods import matplotlib lazily, since it is slow to import and the page opens without it.
    """

    scene: Scene
    footer: str
    record: Record
    results: Results
    schedule: Schedule
    text: tuple[str, ...] = ()  # The tab's Markdown columns.
    inputs: tuple[Input, ...] = ()  # Files that `save` must not overwrite.
    decode: DecodeStates = list  # Applied only to the tiles that a format shows.

    def __repr__(self) -> str:
        return f"Figure: {self.scene.title} · {self.footer}"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Return HTML for notebooks, and a PNG for viewers that run no scripts, such as GitHub."""
        return {
            "text/html": wrap_in_iframe(self.to_bytes("html").decode(), self.scene.title),
            "image/png": base64.b64encode(self.to_bytes("png")).decode(),
        }

    def save(self, path: str | os.PathLike[str], **options: object) -> None:
        """Write the figure to a file.

        Args:
            path: The suffix selects the format: png, pdf, svg, gif, html, npz, or csv if the
                figure holds curves.
            **options: Any of `moment` (the player position), `panel` (a 1-based index), `title`,
                `dark` and `lang`.

        Raises:
            UserError: If the suffix or an option is invalid, or if `path` is an image or a
                checkpoint file that the figure was made from.
        """
        path = Path(path).expanduser()
        format = get_export_format(path)
        if format != "csv":  # `_to_csv` explains why a figure has no curves.
            formats = list_export_formats(bool(self.scene.keyframes), bool(self.scene.list_plots()))
            check_choice(tr("The file's suffix"), format, formats)
        check_writable(path, self.inputs)  # Checked first, since rendering a GIF takes seconds.
        figure = self.with_options(self.record.look.merge_values(**options))
        write_atomically(path, figure.to_bytes(format), self.inputs)

    def with_options(self, options: ExportOptions) -> "Figure":
        """Return a copy that exports with `options`.

        Raises:
            ParameterError: If the scene has no such `options.moment` or `options.panel`.
        """
        options.select_panel_rows(self.scene)  # Called for its validation only.
        return replace(self, record=self.record.model_copy(update={"look": options}))

    def to_bytes(self, format: str) -> bytes:
        """Return the file content in `format`, one of `FORMATS`."""
        if format == "npz":
            return self._to_npz()
        if format == "csv":
            return self._to_csv()
        options = self.record.look
        scene, footer, text = translate((self.scene, self.footer, self.text), options.lang)
        if format == "html":
            return to_html(decode_scene(scene, self.decode), footer, options, text).encode()
        if format == "gif":
            from ddim_demo.figures.static.gif import render_gif

            return render_gif(scene, footer, options, self.decode)
        return self._render_static_figure(scene, footer, format)

    def _render_static_figure(self, scene: Scene, footer: str, format: str) -> bytes:
        from ddim_demo.figures.static.charts import use_figure_style
        from ddim_demo.figures.static.renderer import draw_slide
        from ddim_demo.figures.static.slide_layout import Slide, make_title_text

        options = self.record.look
        # Dates are omitted so that the output is reproducible byte for byte.
        metadata = {
            "png": {PNG_KEY: self.record.model_dump_json()},
            "pdf": {"CreationDate": None},
            "svg": {"Date": None},
        }
        if options.title is None:
            title = make_title_text(scene.title)
        else:
            title = make_title_text(options.title, literal=True)
        keyframe = None if options.moment is None else scene.get_keyframe(options.moment)
        conclusion = scene.panel_conclusion if options.panel else scene.conclusion
        subtitle = keyframe.label if keyframe else conclusion
        panel_rows = decode_panel_rows(options.select_panel_rows(scene), self.decode)
        slide = Slide(title, panel_rows, footer, subtitle)
        if not options.panel:
            slide = replace(slide, equations=tuple(scene.equations), symbols=scene.symbols)
        colors, buffer = DARK if options.dark else LIGHT, io.BytesIO()
        with use_figure_style():
            matplotlib_figure = draw_slide(slide, colors, is_cropped=bool(options.panel))
            matplotlib_figure.savefig(buffer, format=format, metadata=metadata[format])
        return _embed_font(buffer.getvalue()) if format == "svg" else buffer.getvalue()

    def _to_csv(self) -> bytes:
        options = self.record.look
        if not self.scene.list_plots():
            raise UserError(
                tr(
                    "A CSV needs curves, and this figure has none. On Invert, plot the error "
                    "(--curve). On Quality, measure them with ddim-demo quality."
                )
            )
        plots = options.crop_scene(self.scene).list_plots()
        if not plots:
            message = tr("A CSV needs curves, and panel {panel} has none.", panel=options.panel)
            raise ParameterError(message, "panel", options.panel)
        return format_csv(translate(plots, options.lang))

    def _to_npz(self) -> bytes:
        arrays: dict[str, ArrayLike] = {
            "record": self.record.model_dump_json(),
            "alpha_bar": [self.schedule.alpha_bar(t) for t in range(self.schedule.T)],
            **self.scene.arrays,
        }
        for name, trajectory in self.results.items():
            arrays[f"{name}_end"] = np.asarray(trajectory.output)
            if frames := trajectory.frames:
                missing_eps = torch.full_like(frames[0].x_t, torch.nan)
                eps = [missing_eps if frame.eps is None else frame.eps for frame in frames]
                arrays[f"{name}_t"] = [frame.t for frame in frames]
                arrays[f"{name}_x_t"] = torch.stack([frame.x_t for frame in frames])
                arrays[f"{name}_x0_hat"] = torch.stack([frame.x0_hat for frame in frames])
                arrays[f"{name}_eps"] = torch.stack(eps)
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        return buffer.getvalue()


def _embed_font(svg: bytes) -> bytes:
    """Embed the CJK glyphs that the text elements use, since the viewer may have no such font."""
    return svg.replace(b"</style>", f"{make_font_css(svg.decode())}</style>".encode(), 1)
