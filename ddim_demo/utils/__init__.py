"""Infrastructure with no knowledge of diffusion: validation, translation, caches, atomic writes."""
