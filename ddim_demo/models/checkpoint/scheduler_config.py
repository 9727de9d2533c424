"""The noise schedule and prediction type of a checkpoint, from its config or from overrides."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from ddim_demo.diffusion.parameterization import PredictionType, parse_prediction_type
from ddim_demo.diffusion.schedule import MAX_NUM_TIMESTEPS, Schedule
from ddim_demo.models.config_file import CheckpointError, ConfigFile
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import check_choice

Beta = Annotated[float, Field(gt=0, le=1)]
BetaSchedule = Literal["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace"]
SCHEDULE_NAMES = {"cosine": "squaredcos_cap_v2"} | {name: name for name in get_args(BetaSchedule)}
# Class name prefixes of the diffusers schedulers that have no β schedule.
NON_BETA_SCHEDULER_PREFIXES = ("ScoreSde", "KarrasVe", "EDM", "CMStochastic", "FlowMatch")


class ScheduleConfig(ConfigFile):
    """The training settings in scheduler_config.json.

    Sampling options are ignored, since the user selects the sampler.
    """

    ignored = frozenset(
        {"clip_sample", "clip_sample_range", "thresholding", "dynamic_thresholding_ratio"}
        | {"sample_max_value", "timestep_spacing", "steps_offset", "set_alpha_to_one"}
        | {"skip_prk_steps", "solver_order", "solver_type", "algorithm_type", "lower_order_final"}
        | {"euler_at_final", "final_sigmas_type", "lambda_min_clipped", "use_lu_lambdas"}
        | {"use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "interpolation_type"}
        | {"sigma_min", "sigma_max", "predict_x0", "disable_corrector", "solver_p"}
        | {"flow_shift", "time_shift_type", "use_dynamic_shifting", "tensor_format"}
        | {"timestep_values", "shift_terminal", "variance_type", "eta", "noise_sampler_seed"}
        | {"predictor_order", "corrector_order", "tau_func"}
        | {"original_inference_steps", "timestep_scaling"}
    )

    num_train_timesteps: int = Field(1000, ge=1, le=MAX_NUM_TIMESTEPS)
    beta_schedule: BetaSchedule = "linear"
    beta_start: Beta = 1e-4
    beta_end: Beta = 0.02
    trained_betas: tuple[Beta, ...] | None = None
    rescale_betas_zero_snr: bool = False
    prediction_type: PredictionType = "epsilon"

    # Other values of these would change the meaning of the network's output.
    predict_epsilon: Literal[True] = True
    use_flow_sigmas: Literal[False] = False
    snr_shift_scale: Annotated[float, Field(ge=1, le=1)] = 1
    timestep_type: Literal["discrete"] = "discrete"

    def build_schedule(self) -> Schedule:
        """Return the schedule, with its start timestep limited for ε-prediction."""
        schedule = self._build_base_schedule()
        if self.rescale_betas_zero_snr:
            schedule = schedule.rescale_zero_terminal_snr()
        return schedule.limit_start_timestep() if self.prediction_type == "epsilon" else schedule

    def _build_base_schedule(self) -> Schedule:
        T, beta_range = self.num_train_timesteps, (self.beta_start, self.beta_end)
        if self.trained_betas is not None:
            return Schedule(self.trained_betas)
        return {
            "linear": lambda: Schedule.linear(T, *beta_range),
            "scaled_linear": lambda: Schedule.scaled_linear(T, *beta_range),
            "sigmoid": lambda: Schedule.sigmoid(T, *beta_range),
            "squaredcos_cap_v2": lambda: Schedule.cosine(T),
            "laplace": lambda: Schedule.laplace(T),
        }[self.beta_schedule]()

    @model_validator(mode="after")
    def _validate_betas(self) -> Self:
        T, betas = self.num_train_timesteps, self.trained_betas
        if betas is not None and len(betas) != T:
            raise UserError(
                f"trained_betas must have num_train_timesteps = {T} values, got {len(betas)}."
            )
        try:
            self.build_schedule()
        except ValueError as error:
            non_default_keys = ", ".join(sorted(self.model_dump(exclude_defaults=True)))
            raise UserError(f"{error} Check the settings {non_default_keys}.") from None
        return self


@dataclass(frozen=True)
class CheckpointOverrides:
    """User-provided training settings, which take precedence over a checkpoint's configs."""

    schedule: Schedule | str | None = None  # A name selects diffusers' default β range and T.
    prediction: str | None = None
    null_label: int | None = None  # The index of the null (unconditional) class.

    def build_schedule_config(self, saved_config: dict[str, Any] | None) -> ScheduleConfig:
        """Apply the overrides to a saved scheduler config.

        Args:
            saved_config: The parsed scheduler_config.json. If it is None, both `schedule` and
                `prediction` are required.

        Raises:
            CheckpointError: If the result is incomplete or not supported.
        """
        if saved_config is None and (self.schedule is None or self.prediction is None):
            raise CheckpointError(
                "The checkpoint has no scheduler config, and the schedule and prediction type "
                "cannot be inferred from its weights. Pass --schedule and --prediction (in Python, "
                "schedule= and prediction=), or put scheduler_config.json next to its config.json."
            )
        values = dict(saved_config or {})
        if self.schedule is not None:
            values = {"prediction_type": values.get("prediction_type", "epsilon")}
            values |= _get_beta_settings(self.schedule)
        if self.prediction is not None:
            values["prediction_type"] = parse_prediction_type(self.prediction)
        class_name = (saved_config or {}).get("_class_name")
        if str(class_name).startswith(NON_BETA_SCHEDULER_PREFIXES):
            raise CheckpointError(
                f"_class_name must be a scheduler with a β schedule, got {class_name!r:.80}."
            )
        return ScheduleConfig.parse(values)


def _get_beta_settings(schedule: Schedule | str) -> dict[str, Any]:
    """Return the scheduler config entries that define `schedule`."""
    if not isinstance(schedule, Schedule):
        check_choice("schedule", schedule, SCHEDULE_NAMES)
        return {"beta_schedule": SCHEDULE_NAMES[schedule]}
    # A standard schedule must give the same model identity as an object and as a name.
    for name, standard_schedule in (("linear", Schedule.linear()), ("cosine", Schedule.cosine())):
        if schedule.betas == standard_schedule.betas:
            return _get_beta_settings(name)
    return {"num_train_timesteps": schedule.T, "trained_betas": schedule.betas}


NO_OVERRIDES = CheckpointOverrides()
