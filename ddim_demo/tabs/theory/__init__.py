"""The sub-tabs of the theory group, one module each."""
