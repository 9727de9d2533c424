"""The static site: precomputed scenes of every tab, for a few values of each control."""
