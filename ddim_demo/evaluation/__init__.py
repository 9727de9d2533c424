"""Evaluation of sample quality against network calls, over many seeds."""
