"""A fake of Hugging Face's `spaces` 0.51, with its fork per call, quota and error forwarding.

Each call appends the seconds that it is charged to the file named by `$QUOTA_LOG_PATH`.
"""

import multiprocessing
import os
from pathlib import Path

import gradio as gr

QUOTA_SECONDS = 40
END_OF_STREAM = ("end", None)


def GPU(duration):
    def decorate_generator(generator_function):
        def run_child_process(connection):
            try:
                for result in generator_function(*connection.recv()):
                    connection.send(("result", result))
            except Exception as error:
                connection.send(("error", type(error).__name__))
            connection.send(END_OF_STREAM)

        def call_in_fork(*arguments):
            charged_seconds = round(1.5 * duration(*arguments))
            if charged_seconds > QUOTA_SECONDS:
                raise gr.Error("You have exceeded your ZeroGPU quota.")
            with Path(os.environ["QUOTA_LOG_PATH"]).open("a") as quota_log:
                print(charged_seconds, file=quota_log)
            parent_connection, child_connection = multiprocessing.Pipe()
            context = multiprocessing.get_context("fork")
            context.Process(target=run_child_process, args=[child_connection]).start()
            parent_connection.send(arguments)
            for message_type, value in iter(parent_connection.recv, END_OF_STREAM):
                if message_type == "error":
                    raise gr.Error(value)
                yield value

        return call_in_fork

    return decorate_generator
