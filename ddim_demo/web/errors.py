"""Conversion of exceptions to messages that are safe to send to a client."""

import logging

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr, translate
from ddim_demo.web.gradio_workarounds import get_gradio_error_message

log = logging.getLogger(__name__)


def report_translated_error(error: Exception, language: str) -> str:
    """Call `report_error`, and translate its message into `language`."""
    return translate(report_error(error), language)


def report_error(error: Exception) -> str:
    """Return the untranslated message for a client, and log `error` if it is internal.

    Only the text of a `UserError` or a `gr.Error` is returned. The text of any other exception may
    contain server paths or internal state.
    """
    if isinstance(error, UserError):
        return str(error)
    if message := get_gradio_error_message(error):
        return message
    log.error("A request failed.", exc_info=error)
    return tr(
        "Internal server error ({error_type}). See the server log for details.",
        error_type=type(error).__name__,
    )
