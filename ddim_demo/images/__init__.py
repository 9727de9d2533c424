"""Image files, brush strokes and image directories, converted to and from tensors."""
