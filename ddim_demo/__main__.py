"""The entry point of `ddim-demo` and of `python -m ddim_demo`."""

import gc
import sys


def main() -> None:
    """Run the command line. Help needs only the flags, so it skips the slow import of torch."""
    if sys.version_info >= (3, 15) and "--help" in sys.argv:
        sys.set_lazy_imports_filter(lambda importer, *_: str(importer).startswith("ddim_demo"))
        sys.set_lazy_imports("all")
    # The imported objects live until exit, and scanning them would add 40% to the import time.
    gc.disable()
    from ddim_demo import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
