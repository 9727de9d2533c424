"""Tests of spherical interpolation."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd


def make_unit_vector(angle):
    return torch.tensor([math.cos(angle), math.sin(angle)], dtype=torch.float64)


@given(st.floats(0, 1), st.floats(0.01, 3.13))
def test_slerp_has_constant_angular_velocity(w, angle):
    actual = dd.slerp(make_unit_vector(0), make_unit_vector(angle), w)
    torch.testing.assert_close(actual, make_unit_vector(w * angle))


@given(st.floats(0, 1), st.sampled_from([1, -1, 0, 3, 1 + 1e-7, None]))
def test_slerp_is_finite_and_exact_at_endpoints(w, collinear_factor):
    a, independent = torch.randn(2, 1, 3, 8, 8, generator=torch.manual_seed(0))
    b = independent if collinear_factor is None else collinear_factor * a
    assert dd.slerp(a, b, w).isfinite().all()
    assert torch.equal(dd.slerp(a, b, 0), a) and torch.equal(dd.slerp(a, b, 1), b)


def test_slerp_preserves_norm_and_lerp_does_not(cartoon):
    a, b = dd.noise(cartoon, [0, 1]), dd.noise(cartoon, [2, 3])
    assert float(dd.slerp(a, b, 0.5).std()) == pytest.approx(1, abs=0.02)
    assert float(a.lerp(b, 0.5).std()) == pytest.approx(0.71, abs=0.02)
    assert torch.equal(dd.slerp(a, b, 0.3)[1], dd.slerp(a[1], b[1], 0.3))
