"""The Python API for figures and the page. The command line wraps the same functions."""
