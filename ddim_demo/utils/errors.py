"""The exception class whose message is shown to users."""


class UserError(ValueError):
    """Invalid input, with a message written for the user.

    The server sends only this class's messages to clients. Any other exception is logged, since
    its text may contain paths or internal state.
    """
