"""Flags that make each command fast."""

QUICK_FLAGS = {
    "compare": "--ddpm-steps 6 --ddim-steps 3 --eta 0.5 --show-eps",
    "invert": "--steps 3 --edit top --methods",
    "edit": "--strokes beard_redraw-30-10.10 --picture shape:house",
    "interpolate": "--steps 3 --frames 3 --ddpm --picture-b shape:heart",
    "quality": "--calls 2 --sampler heun",
    "markov": "--steps 2",
    "beyond": "--steps 2",
    "sweep": "--steps 2,3",
    "paths": "--ddpm-steps 4 --ddim-steps 4 --shape moons",
    "noising": "--steps 3",
    "step": "--s -1",
    "puzzles": "--steps 3",
    "mistakes": "--steps 3",
}


def get_quick_flags(command):
    """Return `command` followed by its flags, as a list of arguments."""
    measurement_flags = ["--samples=8", "--steps=1,2"] if command == "quality" else []
    return [command, *QUICK_FLAGS[command].split(), *measurement_flags]
