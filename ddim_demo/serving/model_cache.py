"""The server's models, each loaded once, in a background thread, on first use."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import count
from pathlib import Path

from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.hub import DownloadProgressCallback
from ddim_demo.models.checkpoint.resolve import ModelNotFoundError, get_public_name, is_bundled
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import check_choice

ModelSource = str | Model  # A name or path that `load` accepts, or a loaded model.
ModelLoader = Callable[[str, DownloadProgressCallback], Model]


def assign_unique_names(sources: Sequence[ModelSource]) -> dict[str, ModelSource]:
    """Return the distinct `sources` by public name, numbering repeated names: "model (2)"."""
    sources_by_name: dict[str, ModelSource] = {}
    for source in dict.fromkeys(sources):
        # `get_public_name` rejects an invalid source at startup, not on a client's request.
        name = base_name = source.name if isinstance(source, Model) else get_public_name(source)
        numbers = count(len(sources_by_name) + 1)
        while name in sources_by_name:
            name = f"{base_name} ({next(numbers)})"
        sources_by_name[name] = source
    return sources_by_name


def rename_model(model: Model, name: str) -> Model:
    return model if model.name == name else model.copy_with_name(name)


class ModelCache:
    """Lazily loaded models, keyed by public name.

    Clients see only the public name, never the source, which may be a server path. The name is
    unique, and each returned model carries it, for footers, records and `--data`.

    Args:
        sources: The models, in menu order.
        load_model: Loads a source, reporting download progress to its second argument.
    """

    def __init__(self, sources: Sequence[ModelSource], load_model: ModelLoader) -> None:
        self._sources = assign_unique_names(sources)
        self.names = list(self._sources)
        self._load_model = load_model
        self._lock = threading.Lock()
        self._futures: dict[str, Future[Model]] = {}
        self._download_progress: dict[str, tuple[int, int]] = {}

    def fetch_model(self, name: str) -> Future[Model]:
        """Return the future of the model `name`, starting to load it if necessary.

        A failed load is retried, because a download failure may be transient.

        Raises:
            UserError: If `name` is not in `names`.
        """
        check_choice(tr("The model"), name, self.names)
        with self._lock:
            future = self._futures.get(name)
            if future is None or (future.done() and future.exception()):
                self._download_progress.pop(name, None)
                self._futures[name] = future = Future[Model]()
                threading.Thread(target=self._run_loader, args=(name, future), daemon=True).start()
            return future

    def needs_hub(self, name: str) -> bool:
        """Return whether the model `name` is loaded from a Hub id."""
        source = self._sources[name]
        if isinstance(source, Model) or is_bundled(source):
            return False
        return not Path(source).expanduser().exists()

    def get_if_loaded(self, name: str) -> Model | None:
        future = self._futures.get(name)
        return future.result() if future and future.done() and not future.exception() else None

    def get_load_progress(self, name: str) -> tuple[str, float]:
        """Return a status message and the downloaded fraction, which is 0 outside a download."""
        received_bytes, total_bytes = self._download_progress.get(name, (0, 0))
        if received_bytes >= total_bytes:
            return tr("Preparing {name}", name=name), 0.0
        megabytes = {"arrived": received_bytes / 1e6, "total": total_bytes / 1e6}
        status = tr("Downloading {name}: {arrived:.0f} of {total:.0f} MB", name=name, **megabytes)
        return status, received_bytes / total_bytes

    def _run_loader(self, name: str, future: Future[Model]) -> None:
        def record_progress(received_bytes: int, total_bytes: int) -> None:
            self._download_progress[name] = received_bytes, total_bytes

        source = self._sources[name]
        try:
            if isinstance(source, Model):
                model = source
            else:
                model = self._load_model(source, record_progress)
            future.set_result(rename_model(model, name))
        except ModelNotFoundError:
            # The directory was removed after startup. The new error omits its path.
            future.set_exception(ModelNotFoundError(name))
        except Exception as error:  # `future.result()` re-raises it.
            future.set_exception(error)
