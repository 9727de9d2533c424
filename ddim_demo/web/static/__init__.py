"""The page's HTML, CSS and JavaScript files."""

import re
from importlib.resources import files

from ddim_demo.utils.i18n import concatenate_phrases, parse_marked_phrases


def read_static_asset(name: str, **values: str) -> str:
    """Return the file `name` as a translatable phrase, with each `@key` replaced by `values[key]`.

    Placeholders use `@`, because `$` and braces are template syntax in the browser.
    """
    source = files(__name__).joinpath(name).read_text(encoding="utf-8")
    segments = re.split(rf"@({'|'.join(values)})\b", source) if values else [source]
    return concatenate_phrases(
        values[segment] if index % 2 else parse_marked_phrases(segment)
        for index, segment in enumerate(segments)
    )
