"""Serialization of scenes for the browser, where `panels.js` renders them."""

import base64
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ddim_demo.figures.heatmap import make_color_bar
from ddim_demo.figures.scene import (
    Diagram,
    Grid,
    Heading,
    Panel,
    PanelRow,
    Plot,
    PointCloud,
    Scene,
    Table,
    Tile,
)
from ddim_demo.images.conversion import to_data_url, to_image
from ddim_demo.utils.ttl_cache import ThreadSafeTTLCache

PNG_CACHE_BYTES = 48_000_000
PNG_CACHE_TTL_SECONDS = 600

_png_cache: ThreadSafeTTLCache[str] = ThreadSafeTTLCache(
    PNG_CACHE_BYTES, PNG_CACHE_TTL_SECONDS, len
)


class SceneEncoder:
    """Encodes one stream of scenes.

    Images and arrays ("assets") are embedded in the stream, so that a client's image is never
    stored in a file with a URL. Each asset is sent once, keyed by a hash of its content.

    Args:
        cached_asset_keys: Keys of the assets that the browser already has, which are not sent.
        include_timings: Whether headings include wall-clock timings, which are not reproducible.
    """

    def __init__(self, cached_asset_keys: Iterable[str], include_timings: bool = True) -> None:
        self._include_timings = include_timings
        self._sent_keys = set(cached_asset_keys)
        self._new_asset_lines: list[str] = []
        # Maps (id(tensor), batch index) to (tensor, asset key), to avoid hashing a tensor again.
        # The reference to the tensor prevents its id from being reused.
        self._key_cache: dict[tuple[int, int | None], tuple[Tensor, str]] = {}
        self._previous_key_cache = self._key_cache

    def encode(self, scene: Scene) -> dict[str, str]:
        """Encode the next scene of the stream.

        Returns:
            `scene` as JSON; `asset_keys`, the space-separated keys that it references; and
            `assets`, one "key data" line per asset not sent before. All three are strings, because
            Gradio traverses any nested structure several times.
        """
        self._previous_key_cache = self._key_cache
        self._key_cache, self._new_asset_lines = {}, []
        scene_data = {
            "title": scene.title,
            "commentary": scene.commentary,
            "conclusion": scene.conclusion,
            "is_ping_pong": scene.is_ping_pong,
            "keyframes": [
                {
                    "label": keyframe.label,
                    "position": keyframe.position,
                    "panels": self._encode_panel_row(keyframe.panels),
                }
                for keyframe in scene.keyframes
            ],
            "rows_above_player": list(map(self._encode_panel_row, scene.rows_above_player)),
            "panel_rows": list(map(self._encode_panel_row, scene.panel_rows)),
        }
        return {
            "scene": json.dumps(scene_data, ensure_ascii=False, separators=(",", ":")),
            "asset_keys": " ".join({key for _, key in self._key_cache.values()}),
            "assets": "".join(self._new_asset_lines),
        }

    def _encode_panel_row(self, panels: PanelRow) -> list[dict[str, Any]]:
        return [self._encode_heading(panel.heading) | self._encode_panel(panel) for panel in panels]

    def _encode_heading(self, heading: Heading) -> dict[str, Any]:
        return {
            "title": heading.title,
            "color": heading.color,
            "subtitle": heading.subtitle,
            "timing": heading.timing if self._include_timings else "",
            "literal": heading.literal,
        }

    def _encode_panel(self, panel: Panel) -> dict[str, Any]:
        match panel:
            case Grid():
                return self._encode_grid(panel)
            case Table():
                return {
                    "type": "table",
                    "rows": panel.rows,
                    "colors": panel.colors,
                    "footnote": panel.footnote,
                }
            case Plot() | Diagram():
                return _encode_chart(panel)
            case PointCloud():
                return self._encode_point_cloud(panel)

    def _encode_grid(self, grid: Grid) -> dict[str, Any]:
        rows = [
            {
                "label": row.label,
                "tiles": list(map(self._encode_tile, row.tiles)),
                "color": row.color,
            }
            for row in grid.rows
        ]
        color_bar = [self._register_asset(make_color_bar(), 0), grid.scale] if grid.scale else None
        return {
            "type": "grid",
            "rows": rows,
            "headers": grid.headers,
            "footnote": grid.footnote,
            "name": grid.name,
            "color_bar": color_bar,
        }

    def _encode_point_cloud(self, cloud: PointCloud) -> dict[str, Any]:
        tensors = {
            "density": cloud.density,
            "points": cloud.points,
            "trails": cloud.trails,
            "arrows": cloud.arrows,
        }
        asset_keys = {
            name: self._register_asset(tensor)
            for name, tensor in tensors.items()
            if tensor is not None
        }
        predictions = cloud.x0_predictions
        return {
            "type": "point-cloud",
            **asset_keys,
            "x0_predictions": [] if predictions is None else _to_fixed_point(predictions).tolist(),
            "trail_count": 0 if cloud.trails is None else cloud.trails.shape[1],
            "visible_frame_count": cloud.visible_frame_count,
            "extent": cloud.extent,
            "footnote": cloud.footnote,
            "canvas": cloud.canvas,
        }

    def _encode_tile(self, tile: Tile) -> list[Any]:
        """Return a list in the order that `renderTile` expects, which is smaller than an object."""
        key = None if tile.image is None else self._register_asset(tile.image, tile.batch_index)
        return [key, tile.caption, tile.is_preview, tile.canvas, tile.position, tile.placeholder]

    def _register_asset(self, tensor: Tensor, batch_index: int | None = None) -> str:
        """Return the key of `tensor[batch_index]` as a PNG, or of `tensor` as an array."""
        cache_key = id(tensor), batch_index
        if entry := self._key_cache.get(cache_key) or self._previous_key_cache.get(cache_key):
            self._key_cache[cache_key] = entry
            return entry[1]
        values = (tensor if batch_index is None else tensor[batch_index]).contiguous()
        asset_key = hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]
        self._key_cache[cache_key] = tensor, asset_key
        if asset_key not in self._sent_keys:
            self._sent_keys.add(asset_key)
            data = _encode_array(values) if batch_index is None else _encode_png(asset_key, values)
            self._new_asset_lines.append(f"{asset_key} {data}\n")
        return asset_key


def _encode_chart(panel: Plot | Diagram) -> dict[str, Any]:
    # Imported lazily, because matplotlib is slow to import.
    from ddim_demo.figures.static.charts import render_chart_svg

    if isinstance(panel, Diagram):
        return {"type": "diagram", "svg": render_chart_svg(panel)}
    legend = [[series.label, series.color, series.literal] for series in panel.get_legend_entries()]
    return {"type": "plot", "svg": render_chart_svg(panel), "legend": legend}


def _encode_png(asset_key: str, image: Tensor) -> str:
    data_url = _png_cache.get(asset_key) or to_data_url(to_image(image))
    _png_cache.put(asset_key, data_url)
    return data_url


def _encode_array(values: Tensor) -> str:
    return base64.b64encode(_to_fixed_point(values).numpy().tobytes()).decode()


def _to_fixed_point(values: Tensor) -> Tensor:
    """Flatten `values` to int16 in units of 0.001, which `point_cloud.js` decodes."""
    return (values * 1000).round().clamp(-32767, 32767).to(torch.int16).flatten()
