"""Training of a checkpoint on a directory of images. The entry point is `loop.train`."""
