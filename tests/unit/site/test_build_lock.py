"""Two site builds cannot write to one directory at the same time."""

import re
from typing import ClassVar

import ddim_demo as dd
from ddim_demo.site.build import DATA_DIRECTORY_NAME, INDEX_FILE_NAME, build_site
from ddim_demo.tabs import Compare
from ddim_demo.utils.errors import UserError

MODEL = dd.wrap(lambda x, t: x, dd.Schedule.linear(), (3, 8, 8), device="cpu")


class ShortCompare(Compare):
    static_site_values: ClassVar = {"ddpm_steps": (2,), "ddim_steps": (2,), "seed": ()}


def test_concurrent_build_is_rejected_and_first_build_completes(tmp_path):
    errors = []

    class ConcurrentBuildTab(ShortCompare):
        def build_scene(self, model, results):
            try:
                build_site({"compare": ShortCompare}, MODEL, tmp_path, 1, "zh")
            except UserError as error:
                errors.append(str(error))
            return super().build_scene(model, results)

    build_site({"compare": ConcurrentBuildTab}, MODEL, tmp_path, 2, "en")
    assert len(errors) == 2 and f"Another ddim-demo site is writing to {tmp_path}" in errors[0]
    referenced_names = set(
        re.findall(r'"([0-9a-f]{16})"', (tmp_path / INDEX_FILE_NAME).read_text())
    )
    assert len(referenced_names) == 2
    assert referenced_names == {path.stem for path in (tmp_path / DATA_DIRECTORY_NAME).iterdir()}

    build_site({"compare": ShortCompare}, MODEL, tmp_path, 1, "zh")  # The lock was released.
    assert {path.name for path in tmp_path.iterdir()} == {INDEX_FILE_NAME, DATA_DIRECTORY_NAME}
