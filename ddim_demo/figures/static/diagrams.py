"""Drawing of a `Diagram` with matplotlib."""

from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyArrowPatch

from ddim_demo.figures.scene import Arrow, Diagram, Node
from ddim_demo.figures.static.text import BASELINE_OFFSET, draw_text
from ddim_demo.figures.style import Palette

NODE_RADII = {"large": 1.3, "small": 0.15}  # By `Node.kind`, relative to the font size.


def draw_diagram(axes: Axes, diagram: Diagram, font_size: float, colors: Palette) -> None:
    """Draw `diagram` so that it fills `axes`. `font_size` is in points."""
    axes.set(xlim=(0, diagram.width), ylim=(diagram.height, 0))
    axes.set_axis_off()
    for node in diagram.nodes:
        _draw_node(axes, node, font_size, colors)
    for arrow in diagram.arrows:
        _draw_arrow(axes, arrow, font_size, colors)


def _draw_node(axes: Axes, node: Node, font_size: float, colors: Palette) -> None:
    color, is_title = colors[node.color], node.kind == "title"
    if node.kind in NODE_RADII:
        circle = Circle(
            (node.x, node.y),
            NODE_RADII[node.kind],
            zorder=3,
            edgecolor=color,
            facecolor=colors["background"] if node.label else color,
            linewidth=font_size / 9,
        )
        axes.add_patch(circle)
    position, align = (node.x, node.y + BASELINE_OFFSET), "left" if is_title else "center"
    draw_text(axes, axes.transData, position, node.label, font_size, color, align, bold=is_title)


def _draw_arrow(axes: Axes, arrow: Arrow, font_size: float, colors: Palette) -> None:
    dx, dy = (0, NODE_RADII["large"]) if arrow.is_curved else (NODE_RADII["large"], 0)
    curvature = -0.32 if arrow.is_curved else 0
    patch = FancyArrowPatch(
        (arrow.start.x + dx, arrow.start.y - dy),
        (arrow.end.x - dx, arrow.end.y - dy),
        connectionstyle=f"arc3,rad={curvature}",
        arrowstyle="-|>",
        mutation_scale=0.9 * font_size,
        linewidth=font_size / 9,
        color=colors[arrow.end.color],
        shrinkA=0,
        shrinkB=0,
    )
    axes.add_patch(patch)
