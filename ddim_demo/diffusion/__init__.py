"""Diffusion algorithms on tensors. Read `samplers.py` first, then `sampling.py` and `schedule.py`.

Notation, which follows the DDPM paper (the DDIM paper writes α for ᾱ):
    t, s: The current timestep and the next one. Sampling has s < t, and ends at s = −1.
    alpha_bar (ᾱ): The cumulative product of 1 − β, which is `alphas_cumprod` in diffusers.
    x_0, x_t, x_T: A clean sample, the noisy sample at timestep t, and the initial noise.
    eps (ε̂), x0_hat (x̂₀): The predicted noise in x_t, and the x_0 that it implies.
    z: Standard Gaussian noise that a stochastic step adds.
"""
