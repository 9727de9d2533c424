"""Startup of the Gradio server."""

from collections.abc import Callable

import gradio as gr
from starlette.middleware import Middleware
from starlette.responses import FileResponse
from starlette.routing import Route

from ddim_demo.figures import fonts
from ddim_demo.figures.viewer import build_viewer_script, build_viewer_styles
from ddim_demo.serving.context import ServerContext
from ddim_demo.tabs import TABS
from ddim_demo.tabs.context import TabContext
from ddim_demo.tabs.migrations import LINK_VERSION
from ddim_demo.utils.i18n import concatenate_phrases
from ddim_demo.web.gradio_workarounds import (
    DARK_THEME_SELECTOR,
    LAUNCH_OPTIONS,
    LanguageMiddleware,
    preserve_telemetry_variable,
    reduce_queue_polling,
    wait_for_interrupt,
)
from ddim_demo.web.handlers import Handlers
from ddim_demo.web.links import get_space_url
from ddim_demo.web.locale import LanguageResolver
from ddim_demo.web.page import Page
from ddim_demo.web.static import read_static_asset
from ddim_demo.web.uploads import UploadStore

# The maximum number of concurrent requests. Each thread mostly sleeps while the workers sample.
MAX_THREAD_COUNT = 200
FONT_FAMILIES = [
    "ui-sans-serif",
    "system-ui",
    "Segoe UI",
    "DejaVu Sans",
    fonts.FAMILY,
    "sans-serif",
]
NOTEBOOK_FRAME_HEIGHT = 860
SCRIPT_FILES = (
    "links.js",
    "export_buttons.js",
    "live_viewer.js",
    "step_sliders.js",
    "control_labels.js",
    "page.js",
)


def serve(
    server_context: ServerContext,
    tab_context: TabContext,
    open_browser: bool,
    lang: str | None,
    block: bool = True,
    share: bool = False,
    server_name: str | None = None,
    server_port: int | None = None,
    on_ready: Callable[[], None] = lambda: None,
) -> gr.Blocks:
    """Start the server, which shows the first model's loading progress, and wait for that model.

    Args:
        server_context: The model cache and the job queue.
        tab_context: Custom samplers and reference images.
        open_browser: Whether to open the page in a browser.
        lang: Overrides each browser's language.
        block: Whether to wait for Ctrl-C before returning.
        share: Whether to open a public tunnel. Never pass None on to Gradio, which would then
            open one on Colab, Kaggle and SageMaker, or if GRADIO_SHARE is set.
        server_name: The address to bind to. Defaults to GRADIO_SERVER_NAME, or loopback.
        server_port: Defaults to the first free port from GRADIO_SERVER_PORT, or from 7860.
        on_ready: Called once the server runs and has a usable model.

    Returns:
        The launched app.

    Raises:
        Exception: The load error, after the server has stopped, if no model is usable.
    """
    server_context.raise_if_unusable()
    with preserve_telemetry_variable():
        blocks = _launch_page(
            server_context, tab_context, open_browser, lang, bool(share), server_name, server_port
        )
    try:
        server_context.wait_for_usable_model()
    except BaseException:
        blocks.close(verbose=False)
        raise
    on_ready()
    if block:
        wait_for_interrupt(blocks)
    return blocks


def _launch_page(
    server_context: ServerContext,
    tab_context: TabContext,
    open_browser: bool,
    lang: str | None,
    share: bool,
    server_name: str | None,
    server_port: int | None,
) -> gr.Blocks:
    resolve_language = LanguageResolver(lang)
    uploads = UploadStore(resolve_language)
    handlers = Handlers(server_context, uploads, resolve_language, share, tab_context)
    page = Page(TABS, server_context.models, handlers, resolve_language)
    blocks = page.blocks.queue(max_size=4 * MAX_THREAD_COUNT, api_open=False)
    reduce_queue_polling(blocks)
    constants: dict[str, object] = {
        "LINK_VERSION": LINK_VERSION,
        "SPACE_URL": get_space_url(),
        "FONT_FAMILY": fonts.FAMILY,
        "FONT_WEIGHTS": [*fonts.FILES_BY_WEIGHT],
    }
    scripts = map(read_static_asset, SCRIPT_FILES)
    blocks.launch(
        theme=gr.themes.Base(
            primary_hue="slate", neutral_hue="slate", font=FONT_FAMILIES, font_mono=["monospace"]
        ),
        css=concatenate_phrases(
            [
                read_static_asset("gradio.css"),
                read_static_asset("page.css"),
                build_viewer_styles(DARK_THEME_SELECTOR),
            ]
        ),
        head=build_viewer_script(constants, *scripts),
        app_kwargs={
            "routes": [uploads.route, *map(_create_font_route, fonts.FILES_BY_WEIGHT)],
            "middleware": [Middleware(LanguageMiddleware, resolve_language)],
        },
        inbrowser=open_browser,
        prevent_thread_lock=True,
        server_name=server_name,
        server_port=server_port,
        share=share,
        height=NOTEBOOK_FRAME_HEIGHT,
        max_threads=MAX_THREAD_COUNT,
        footer_links=[],
        ssr_mode=False,
        run_history=False,
        enable_monitoring=False,
        mcp_server=False,
        **LAUNCH_OPTIONS,
    )
    return blocks


def _create_font_route(weight: str) -> Route:
    return Route(f"/font/{weight}", lambda _: FileResponse(fonts.FILES_BY_WEIGHT[weight]))
