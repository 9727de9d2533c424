"""Checkpoints in diffusers' format: locating, downloading, reading and writing."""
