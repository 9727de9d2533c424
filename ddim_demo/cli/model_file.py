"""`--model file.py:function`, which runs the user's code.

This module is in `cli/`, above every other package, so that a record, a link or a request of the
page cannot reach it.
"""

import importlib.util
import sys
import traceback
from pathlib import Path

from ddim_demo.api.figures import check_image_model
from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.resolve import MODEL_FILE_PATTERN
from ddim_demo.models.checkpoint.scheduler_config import NO_OVERRIDES, CheckpointOverrides
from ddim_demo.models.device import Precision, select_device
from ddim_demo.models.guided import resolve_guidance
from ddim_demo.models.unet_model import load
from ddim_demo.models.wrapped import DEFAULT_NAME
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr


def is_model_file(source: str) -> bool:
    """Return whether the value of --model names Python code."""
    return bool(MODEL_FILE_PATTERN.fullmatch(source))


def load_model_flag(
    source: str,
    device: str | None,
    precision: Precision,
    overrides: CheckpointOverrides = NO_OVERRIDES,
) -> Model:
    """Load the value of --model: `file.py:function`, or anything that `dd.load` accepts.

    Raises:
        UserError: If the model cannot be loaded, or a flag contradicts the function's model.
    """
    if not (match := MODEL_FILE_PATTERN.fullmatch(source)):
        return load(source, device, precision, **vars(overrides))
    for name, value in vars(overrides).items():
        if value is not None:
            raise _make_flag_error(f"--{name.replace('_', '-')} {value}", source)
    model = _load_model_file(Path(match["path"]).expanduser(), match["function"])
    if device and select_device(device).type != model.device.type:
        raise _make_flag_error(f"--device {device}", f"{source} ({model.device})")
    if precision == "float32" and model.execution.precision != "float32":
        raise _make_flag_error("--precision float32", f"{source} ({model.execution.compute_dtype})")
    return model


def _make_flag_error(flag: str, source: str) -> UserError:
    return UserError(
        tr(
            "{flag} does not apply to {source}. Set it in the function that returns the model.",
            flag=flag,
            source=source,
        )
    )


def _load_model_file(path: Path, function_name: str | None) -> Model:
    if not path.is_file():
        raise UserError(tr("There is no file {path}.", path=path))
    if not function_name:
        raise UserError(
            tr(
                "--model must name a function that returns a model, such as {path}:load_model.",
                path=path,
            )
        )
    model = _call_function(path.resolve(), function_name)
    if not isinstance(model, Model):
        raise UserError(
            tr(
                "{function}() must return a model from dd.wrap, dd.wrap_pipeline or dd.load, got "
                "{type_name}.",
                function=function_name,
                type_name=type(model).__name__,
            )
        )
    check_image_model(model)
    base_model = model.base.bind_source_file(path.resolve())
    if model.name == DEFAULT_NAME:
        base_model = base_model.copy_with_name(f"{path.name}:{function_name}")
    label = model.guidance.label
    return resolve_guidance(base_model, label, model.guidance.scale) if label else base_model


def _call_function(path: Path, function_name: str) -> object:
    """Import `path`, with its directory on `sys.path` as for a script, and call the function."""
    spec = importlib.util.spec_from_file_location(f"_model_file_{path.stem}", path)
    assert spec and spec.loader
    # dataclasses and pickle look up a class's module by name.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    # A training script often parses its arguments on import, and must not see this command's.
    command_arguments, sys.argv = sys.argv, [str(path)]
    try:
        spec.loader.exec_module(module)
        if callable(function := getattr(module, function_name, None)):
            return function()
    except (Exception, SystemExit) as error:
        raise UserError(
            tr(
                "{name} raised an exception.\n{traceback}",
                name=f"{path.name}:{function_name}",
                traceback=_format_user_traceback(error, path),
            )
        ) from None
    finally:
        sys.argv = command_arguments
    raise UserError(tr("{path} has no function {function}.", path=path, function=function_name))


def _format_user_traceback(error: BaseException, path: Path) -> str:
    """Format `error` from the first frame in the file `path`."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename != str(path):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry)).rstrip()
