"""A renderer-independent description of a figure.

A scene consists of rows of panels. A panel is an image grid, a plot, a table, a diagram or a point
cloud. Every color is a key of `style.COLORS`. `viewer/encoder.py` serializes some of these classes
by field name for the JavaScript viewer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from torch import Tensor

from ddim_demo.figures.style import LEGEND_MARKERS
from ddim_demo.utils.i18n import concatenate_phrases


@dataclass(frozen=True, eq=False)
class Tile:
    """One image of a grid. A renderer needs it decoded: see `latent_decoding.py`."""

    image: Tensor | None  # A batch (N, C, H, W), or None until it is computed.
    caption: str = ""
    batch_index: int = 0  # The batch index of the displayed image.
    is_preview: bool = False  # Whether it substitutes for an unfinished image.
    noisy: bool = False  # Whether a GIF may quantize its colors coarsely.
    canvas: bool = False  # Whether the user can draw on it on the page.
    placeholder: str = ""  # Text that is displayed if there will never be an image.
    position: float | None = None  # The player position that a click seeks to.
    is_decoded: bool = False  # Whether `image` is pixels in [−1, 1], and not a model's state.


@dataclass(frozen=True)
class TileRow:
    """A labeled row of a grid."""

    label: str
    tiles: Sequence[Tile]
    color: str = "neutral"


@dataclass(frozen=True)
class Heading:
    """The text above a panel."""

    title: str = ""
    color: str = "neutral"
    subtitle: str = ""
    timing: str = ""  # Displayed on the page only, since exported files must be reproducible.
    literal: bool = False  # Whether the title is user text, in which "x_t" is not typeset.


@dataclass(frozen=True)
class Grid:
    """A panel of images."""

    heading: Heading
    rows: Sequence[TileRow]
    headers: Sequence[str] = ()  # Column headers.
    scale: float | None = None  # If set, adds a color bar for the range [0, scale].
    footnote: str = ""
    name: str = ""  # The title on narrow screens, where the grid is not below its player panel.

    @property
    def column_count(self) -> int:
        return max(len(row.tiles) for row in self.rows)


@dataclass(frozen=True)
class Series:
    """One curve of a plot."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    color: str = "neutral"
    style: str = "o-"  # A matplotlib format string.
    errors: Sequence[float] = ()  # Half-widths of the error bars.
    literal: bool = False  # See `Heading.literal`.
    # Columns of the CSV export, which are not drawn. They stay empty where they do not apply.
    step_counts: Sequence[int] = field(default=(), compare=False)
    call_counts: Sequence[int] = field(default=(), compare=False)  # NFE per image.
    sample_count: int | None = None  # The number of samples behind each point.

    @property
    def is_reference_line(self) -> bool:
        """Whether this is one value, drawn as a dotted horizontal line."""
        return self.style == ":"


@dataclass(frozen=True)
class Plot:
    """A panel with a line chart."""

    heading: Heading
    x_label: str
    y_label: str
    series: Sequence[Series]
    log_x: bool = False
    log_y: bool = False
    x_column: str = ""  # The CSV column for x, unless x is the step count or the NFE.
    csv_note: str = ""  # A caveat that the CSV repeats in each row, since it has no axis labels.

    def get_legend_entries(self) -> list[Series]:
        """Return the legend entries: each labeled series, with its marker before its label."""
        entries = []
        for series in self.series:
            if series.label:
                label = concatenate_phrases([LEGEND_MARKERS[series.style[0]], " ", series.label])
                entries.append(replace(series, label=label))
        return entries


@dataclass(frozen=True)
class Table:
    """A panel of text cells."""

    heading: Heading
    rows: Sequence[Sequence[str]]  # The first row is the header.
    colors: Sequence[str] = ()  # The color of the first cell of each body row.
    footnote: str = ""


@dataclass(frozen=True, eq=False)
class PointCloud:
    """A panel of 2-D points over a density map, with the trajectories of some points."""

    heading: Heading
    density: Tensor  # (H, W), in [0, 1].
    points: Tensor  # (1, N, 2).
    extent: float  # The view spans [−extent, extent] on both axes.
    trails: Tensor | None = None  # (frames, trajectories, 2).
    visible_frame_count: int = 0  # The number of leading frames of `trails` that are visible.
    x0_predictions: Tensor | None = None  # (trajectories, 2): x̂₀ at the last visible frame.
    arrows: Tensor | None = None  # (count, 4): a vector field as rows of x, y, dx, dy.
    footnote: str = ""
    canvas: bool = False  # See `Tile.canvas`.


@dataclass(frozen=True)
class Node:
    """A node of a diagram. "large" and "small" nodes are circles, and the others only text."""

    x: float
    y: float
    label: str
    color: str
    kind: Literal["large", "small", "text", "title"]


@dataclass(frozen=True)
class Arrow:
    """A directed edge of a diagram."""

    start: Node
    end: Node
    is_curved: bool = False  # Whether it is an arc above the nodes rather than a straight line.


@dataclass(frozen=True)
class Diagram:
    """A panel with a graph. Lengths are multiples of the font size, from the top left corner."""

    heading: Heading
    width: float
    height: float
    nodes: tuple[Node, ...]
    arrows: tuple[Arrow, ...]


Panel = Grid | Plot | Table | PointCloud | Diagram
PanelRow = Sequence[Panel]


@dataclass(frozen=True)
class Keyframe:
    """The panels that the player shows at one position."""

    label: str
    panels: PanelRow
    position: float  # Usually the timestep. The player keeps it when the scene is replaced.


@dataclass(frozen=True)
class Equation:
    """A named formula. `tex` is in the subset of TeX that both KaTeX and mathtext accept."""

    name: str
    tex: str

    def to_markdown(self) -> str:
        """Return the formula as display math, for a column of `Tab.text`."""
        return f"\n$${self.tex}$$\n"


@dataclass(frozen=True)
class Scene:
    """A complete figure.

    Attributes:
        title: The default title of an export.
        panel_rows: The rows below the player.
        commentary: The "What to notice" text.
        keyframes: The player's content. If empty, there is no player.
        rows_above_player: The rows above the player.
        conclusion: A computed sentence that slides also show. It may contain user text.
        is_ping_pong: Whether the player automatically loops forward and backward.
        static_rows: If not empty, replaces `panel_rows` in PNG, PDF and SVG exports.
        arrays: Displayed values that are not a job's result, for the .npz export.
        panel_conclusion: The part of `conclusion` that a single-panel export keeps.
        equations: The method's equations, which exports typeset.
        symbols: Definitions of the symbols in `equations` and in the panels, which exports show.
    """

    title: str
    panel_rows: Sequence[PanelRow]
    commentary: str = ""
    keyframes: Sequence[Keyframe] = ()
    rows_above_player: Sequence[PanelRow] = ()
    conclusion: str = ""
    is_ping_pong: bool = False
    static_rows: Sequence[PanelRow] = ()
    arrays: Mapping[str, ArrayLike] = field(default_factory=dict)
    panel_conclusion: str = ""
    equations: Sequence[Equation] = ()
    symbols: str = ""

    def get_keyframe(self, position: float | None) -> Keyframe | None:
        """Return the keyframe nearest to `position` (default: the last), or None if none exists."""
        if position is None:
            return self.keyframes[-1] if self.keyframes else None
        return min(
            self.keyframes, key=lambda keyframe: abs(keyframe.position - position), default=None
        )

    def list_panels(self, position: float | None = None) -> list[Panel]:
        """Return the panels on the page at player `position`, in reading order."""
        keyframe = self.get_keyframe(position)
        rows = [*self.rows_above_player, keyframe.panels if keyframe else [], *self.panel_rows]
        return [panel for row in rows for panel in row]

    def list_plots(self) -> list[Plot]:
        """Return the panels that hold curves, in reading order."""
        return [panel for panel in self.list_panels() if isinstance(panel, Plot)]
