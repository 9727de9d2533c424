"""Lenient parsing of malformed and outdated links."""

import pytest

from ddim_demo.tabs import TABS
from ddim_demo.web.links import Link, parse_saved_tabs


@pytest.mark.parametrize(
    ("query", "expected_settings", "expected_error"),
    [
        ({"tab": "step", "amp;eta": "1"}, {"eta": 1}, None),
        ({"tab=step&eta=1": ""}, {"eta": 1}, None),
        ({"tab": "step", "eta": "1", "fbclid": ""}, {"eta": 1}, None),
        ({"tab": "step", "eta": "1", "pict": ""}, {"eta": 1}, "truncated after 'pict'"),
        ({"tab": "step", "eta": "1", "seed": ""}, {"eta": 1}, "Seed must be"),
        ({"tab": "step", "seed": "abc", "t": "150", "s": "9"}, {"t": 150, "s": 9}, "got 'abc'"),
        ({"tab": "step", "eta": "1", "t": "5"}, {"eta": 1}, "s must be below"),
        ({"tab": "step", "picture": "/a/b.png", "eta": "1"}, {"eta": 1}, "must be an example"),
        ({"tab": "paths", "v": "2"}, {"score": False, "guesses": False}, None),
    ],
)
def test_link_keeps_valid_settings_and_reports_invalid_ones(
    query, expected_settings, expected_error
):
    link = Link(query)
    assert link.parse_settings(link.parse_tab(TABS), 1000) == expected_settings
    matches = [expected_error in error for error in link.errors]
    assert matches == ([True] if expected_error else [])


@pytest.mark.parametrize(
    "payload", [None, [], {"edit": "text"}, {"edit": {"query": {"seed": []}, "upload_ids": {}}}]
)
def test_malformed_saved_tabs_are_ignored(payload):
    assert parse_saved_tabs(payload) == {}
