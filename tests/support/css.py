"""Parsing of the app's style sheets."""

import re


def parse_selectors(css):
    """Return the set of selectors in `css`, with selector lists split at top-level commas."""
    selector_lists = re.findall(r"([^{}]+)\{[^{}]*\}", re.sub(r"/\*.*?\*/", "", css, flags=re.S))
    return {
        selector.strip()
        for selector_list in selector_lists
        for selector in re.split(r",(?![^()]*\))", selector_list)
    }
