"""The matplotlib renderer, which exports a scene as a PNG, PDF, SVG or GIF."""
