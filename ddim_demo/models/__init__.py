"""Noise predictors: the UNet with its checkpoints and backends, and analytic Gaussian mixtures."""
