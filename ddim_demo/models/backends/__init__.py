"""Accelerated UNet backends, each verified against eager float32. Start with `selection.py`."""
