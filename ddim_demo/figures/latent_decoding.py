"""Conversion of a scene's tiles from model states to images, just before they are displayed.

A decoder can cost more than the network, so only the panels that an output shows are decoded.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from ddim_demo.figures.scene import Grid, Panel, PanelRow, Scene

DecodeStates = Callable[[Sequence[Tensor]], list[Tensor]]  # See `Model.decode_cached`.


def decode_panel_rows(
    panel_rows: Sequence[PanelRow], decode: DecodeStates, skip_previews: bool = False
) -> Sequence[PanelRow]:
    """Return `panel_rows` with images instead of states. `decode` is called once.

    With `skip_previews`, the tiles of unfinished images are emptied instead of decoded.
    """
    grids = [panel for panel_row in panel_rows for panel in panel_row if isinstance(panel, Grid)]
    states_by_tile = {
        tile: tile.image
        for grid in grids
        for row in grid.rows
        for tile in row.tiles
        if tile.image is not None and not tile.is_decoded
    }
    skipped_tiles = {
        tile: replace(tile, image=None)
        for tile in states_by_tile
        if skip_previews and tile.is_preview
    }
    states_by_tile = {tile: x for tile, x in states_by_tile.items() if tile not in skipped_tiles}
    images = decode(list(states_by_tile.values()))
    decoded_tiles = skipped_tiles | {
        tile: replace(tile, image=image, is_decoded=True)
        for tile, image in zip(states_by_tile, images, strict=True)
        if image is not tile.image
    }

    def decode_panel(panel: Panel) -> Panel:
        if not isinstance(panel, Grid) or not decoded_tiles:
            return panel
        rows = [
            replace(row, tiles=[decoded_tiles.get(tile, tile) for tile in row.tiles])
            for row in panel.rows
        ]
        return replace(panel, rows=rows)

    return [list(map(decode_panel, panel_row)) for panel_row in panel_rows]


def decode_scene(scene: Scene, decode: DecodeStates, skip_previews: bool = False) -> Scene:
    """Decode all that the viewer shows of `scene`, which excludes `static_rows`."""
    player_rows = [keyframe.panels for keyframe in scene.keyframes]
    all_rows = [*scene.rows_above_player, *player_rows, *scene.panel_rows]
    rows = iter(decode_panel_rows(all_rows, decode, skip_previews))
    return replace(
        scene,
        rows_above_player=[next(rows) for _ in scene.rows_above_player],
        keyframes=[replace(keyframe, panels=next(rows)) for keyframe in scene.keyframes],
        panel_rows=list(rows),
    )
