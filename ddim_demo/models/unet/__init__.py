"""The UNet and its config. Read `network.py` first, then `layers.py`."""
