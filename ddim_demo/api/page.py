"""`dd.launch`, which serves the page with custom models and samplers."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ddim_demo.api.figures import validate_image_model
from ddim_demo.api.quality import DirectoryPath, make_reference_reader
from ddim_demo.jobs.custom_samplers import SamplerFactory, check_sampler_factories
from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.resolve import DEFAULT_MENU
from ddim_demo.serving.context import ServerContext
from ddim_demo.tabs.context import TabContext
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.proxy_environment import override_proxies
from ddim_demo.utils.validation import make_value_error, parse_language, quote_value


@dataclass(frozen=True, repr=False)
class RunningPage:
    """A handle to the server that `launch` started.

    Attributes:
        url: The local URL.
        close: Stops the server and restores the proxy environment variables.
        share_url: The public URL if `share=True`, or else None.
    """

    url: str
    close: Callable[[], None]
    share_url: str | None = None

    def __repr__(self) -> str:
        return f"The page at {self.share_url or self.url}"


def _to_model_source(model: Model | str | os.PathLike[str]) -> Model | str:
    if isinstance(model, os.PathLike):  # Absolute, so that it cannot be read as a bundled name.
        return str(Path(model).expanduser().absolute())
    return model if isinstance(model, str) else validate_image_model(model)


def launch(
    models: Sequence[Model | str | os.PathLike[str]] | Model | str = DEFAULT_MENU,
    samplers: Mapping[str, SamplerFactory] | None = None,
    *,
    data: DirectoryPath | None = None,
    lang: str | None = None,
    open_browser: bool = False,
    block: bool = True,
    share: bool = False,
) -> RunningPage:
    """Serve the page on loopback, or on GRADIO_SERVER_NAME if that is set.

    A notebook displays the page in the cell's output. While the page runs, the process's proxy
    environment variables exempt loopback. They are restored by `close()`, by Ctrl-C while this
    call blocks, or if the launch fails.

    Args:
        models: One model or several, in menu order. Each is a bundled name, a checkpoint path, a
            Hub id, or an image model from `dd.load`, `dd.wrap` or `dd.guided`. The page opens with
            the first. Defaults to faces-64, cartoon-64 and a CIFAR-10 model from the Hub.
        samplers: Custom sampler factories by display name, such as `{"mine": MySampler}`. Each is
            a class or a function that takes `steps=`. It also receives the page's `eta`,
            `variance`, `spacing` and `clip` if it has those parameters and `functools.partial` has
            not bound them. A built-in name, such as "heun", replaces that sampler.
        data: A directory of reference images for the first model. The Quality tab shows 12 of them
            to every client.
        lang: The page's language, as a tag such as "en" or "zh-CN". None uses each browser's.
        open_browser: Whether to open the page in the default browser.
        block: Whether to wait for Ctrl-C before returning. A notebook or a REPL never waits.
        share: Whether to open a public tunnel through gradio.live. Anyone with its URL can use the
            page.

    Returns:
        A handle with the local `url`, the public `share_url` (or None) and a `close()` method.

    Raises:
        ValueError: If an argument is invalid, or if no model can be loaded.
        OSError: If no port is available.

    Example:
        ```python
        page = dd.launch([model, "faces-64"], {"mine": MySampler}, block=False)
        print(page.url)
        page.close()
        ```
    """
    model_list = [models] if isinstance(models, Model | str | os.PathLike) else list(models)
    if not model_list:
        raise UserError(
            tr("models must contain at least one model, got {value}.", value=quote_value(models))
        )
    model_sources = [_to_model_source(model) for model in model_list]
    if not isinstance(share, bool):  # A truthy "no" must not publish the page.
        raise make_value_error("share", tr("true or false"), share)
    language = None if lang is None else parse_language(lang)
    check_sampler_factories(samplers or {})
    restore_proxies = override_proxies()
    try:
        server_context = ServerContext(model_sources)
        tab_context = TabContext(
            dict(samplers or {}), make_reference_reader(data, server_context.models.names[0])
        )
        # Gradio takes seconds to import, and the first model loads meanwhile.
        from ddim_demo.web.server import serve

        blocks = serve(server_context, tab_context, open_browser, language, block, share)
    except BaseException:
        restore_proxies()
        raise
    if blocks.server.should_exit:  # `serve` blocked until Ctrl-C stopped the server.
        restore_proxies()

    def close_page() -> None:
        try:
            blocks.close(verbose=False)
        finally:
            restore_proxies()

    return RunningPage(str(blocks.local_url), close_page, blocks.share_url)
