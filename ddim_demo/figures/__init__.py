"""Figures: a result is described once as a `Scene`, which the page and the exporters render."""
