"""The `Tab` base class, and factories for the settings that several tabs share.

The page, the command line and `dd.figure` all handle a request in the same four stages:

1. `Tab.bind_model` validates the setting values and returns an immutable tab and its model.
2. `Tab.make_jobs` describes the required computations. It runs nothing.
3. A `JobQueue` runs each job, or returns its cached result.
4. `Tab.build_scene` arranges the results as a `Scene`, which a renderer displays or exports.

A subclass declares its settings and implements stages 2 and 4. See `compare.py` for an example.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import PrivateAttr

from ddim_demo.diffusion.noise import MAX_SEED
from ddim_demo.figures.export import Figure, list_export_formats
from ddim_demo.figures.latent_decoding import decode_scene
from ddim_demo.figures.record import FORMAT, Record
from ddim_demo.figures.scene import Scene
from ddim_demo.images.sources import EXAMPLE_LABELS, EmbeddedImage, ImageSource
from ddim_demo.jobs.base import Job, Results, sort_topologically
from ddim_demo.jobs.image_loading import EncodeJob, make_image_job
from ddim_demo.jobs.protected_inputs import ImageInputs, list_checkpoint_inputs
from ddim_demo.models.base import Model
from ddim_demo.models.device import ASSUMED_GFLOPS
from ddim_demo.models.execution import select_execution_mode
from ddim_demo.tabs.context import EMPTY_CONTEXT, TabContext
from ddim_demo.utils.atomic_write import Input
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_sentences, join_with_dots, join_with_template, tr
from ddim_demo.utils.settings import DEFAULT_NUM_TIMESTEPS, Settings, SettingSpec, define_setting
from ddim_demo.utils.validation import check_choice, reraise_as_parameter_error

QUALITY_GROUP, THEORY_GROUP = tr("Quality"), tr("The maths")
SPACINGS = {"trailing": tr("trailing"), "leading": tr("leading"), "quadratic": tr("quadratic")}
DEFAULT_SEED = 3  # Gives a representative sample of the default model; see its model card.
# A decoder that takes over half a second would delay the result with previews of it.
MAX_PREVIEW_GFLOP = ASSUMED_GFLOPS / 2


class Tab(Settings):
    """An experiment. Its fields are its settings, and an instance holds one set of values.

    Each field is also a widget, a CLI flag, a link key, a record key and a `dd.figure` keyword.
    The docstring of a subclass is the `--help` text of its command.

    Attributes:
        command: Name of the CLI command, which also identifies the tab in links and records.
        label: Title of the tab on the page.
        group: Label of the parent tab, or "" for a top-level tab.
        text: Markdown shown above the controls, one string per column.
        advanced_settings: Names of the settings in the collapsed "More" section.
        footer_settings: Names of the settings that the footer states even at their defaults, as it
            does seeds and step counts.
        self_evident_settings: Names of the settings that the figure itself shows, which the footer
            omits.
        labeling_settings: Names of the settings that `get_setting_labels` reads. They are validated
            first, so that errors in the others have their labels.
        static_site_values: Values that the static site precomputes, by setting name. An empty
            tuple selects a few seeds.
        has_player: Whether the scene has keyframes, and so can be exported as an animation.
        has_curves: Whether the scene can have a plot, and so can be exported as CSV.
        examples_follow_label: Whether example images are sampled with the selected class label
            rather than unconditionally.
        needs_encoder: Whether the tab encodes an image at any settings.
        needs_float32: Whether the model must run in float32.
        has_concurrent_runs: Whether the jobs are many single-image runs, to be run concurrently.
        uses_network: Whether the tab runs on the selected model. If False, the subclass
            implements `get_builtin_model`.
    """

    command: ClassVar[str]
    label: ClassVar[str]
    group: ClassVar[str] = ""
    text: ClassVar[tuple[str, ...]] = ()
    advanced_settings: ClassVar[tuple[str, ...]] = ()
    footer_settings: ClassVar[tuple[str, ...]] = ()
    self_evident_settings: ClassVar[tuple[str, ...]] = ()
    labeling_settings: ClassVar[tuple[str, ...]] = ()
    static_site_values: ClassVar[dict[str, tuple[Any, ...]]] = {}
    has_player: ClassVar[bool] = False
    has_curves: ClassVar[bool] = False
    examples_follow_label: ClassVar[bool] = True
    needs_encoder: ClassVar[bool] = False
    needs_float32: ClassVar[bool] = False
    has_concurrent_runs: ClassVar[bool] = False
    uses_network: ClassVar[bool] = True

    _context: TabContext = PrivateAttr(default_factory=TabContext)

    # Methods that subclasses implement.

    def make_jobs(self, model: Model) -> Mapping[str, Job]:
        """Describe the computations that these settings require, without running them.

        A job is its own cache key, so changing a setting reruns only the jobs that depend on it.

        Args:
            model: The model that the jobs will run on, as returned by `bind_model`.

        Returns:
            Jobs by name, highest priority first. The names are the keys of `results` in
            `build_scene`, and name the arrays of an exported .npz file.
        """
        raise NotImplementedError

    def build_scene(self, model: Model, results: Results) -> Scene:
        """Arrange the jobs' results as panels, keyframes and commentary.

        The page calls this several times per second while the jobs run, so it must be fast and
        must accept partial results.

        Args:
            model: The model that was passed to `make_jobs`.
            results: One `Trajectory` per job, with the keys and order of `make_jobs`. Until a job
                has finished, its `output` is None and its `frames` may be empty.

        Returns:
            A renderer-independent description of the figure.
        """
        raise NotImplementedError

    def get_builtin_model(self) -> Model:
        """Return the model that the tab runs on. Required only if `uses_network` is False."""
        raise NotImplementedError

    # Optional hooks.

    def list_custom_samplers(self) -> list[str]:
        """Return the names of the user-defined samplers that these settings select."""
        return []

    def list_unused_settings(self) -> set[str]:
        """Return the names of the settings that have no effect, given the other values."""
        return set()

    def get_setting_labels(self) -> dict[str, str]:
        """Return the label of each setting whose name for users depends on the other values."""
        return {}

    @classmethod
    def list_advanced_settings(cls, context: TabContext) -> tuple[str, ...]:
        """Return `advanced_settings`, which a subclass may adapt to `context`."""
        return cls.advanced_settings

    @classmethod
    def get_specs(
        cls, T: int = DEFAULT_NUM_TIMESTEPS, context: TabContext = EMPTY_CONTEXT
    ) -> dict[str, SettingSpec]:
        """Return each setting's spec for `T` timesteps. A subclass may adapt it to `context`."""
        return super().get_specs(T)

    def get_labeled_specs(self, T: int) -> dict[str, SettingSpec]:
        """Return `get_specs` for this tab's context, with the labels of `get_setting_labels`."""
        labels = self.get_setting_labels()
        return {
            name: replace(spec, label=labels.get(name, spec.label))
            for name, spec in self.get_specs(T, self._context).items()
        }

    # Construction and validation.

    @classmethod
    def bind_model(
        cls, values: Mapping[str, Any], model: Model | None, context: TabContext = EMPTY_CONTEXT
    ) -> tuple[Self, Model]:
        """Validate `values` against `model`, and select the model's execution mode.

        Args:
            values: Unvalidated values by setting name. Omitted settings take their defaults.
            model: The selected model, or None if `uses_network` is False.
            context: Application inputs that are not settings, such as custom samplers.

        Returns:
            The tab, and the model to pass to `make_jobs` and `build_scene`.

        Raises:
            UserError: If a value is invalid, or an image setting is incompatible with `model`.
        """
        if model is None:
            tab = cls.from_values(values, context=context)
            return tab, tab.get_builtin_model()
        model = select_execution_mode(
            model, needs_float32=cls.needs_float32, has_concurrent_runs=cls.has_concurrent_runs
        )
        tab = cls.from_values(values, model.schedule.T, context)
        for name in cls.list_image_settings():
            if source := getattr(tab, name):
                with reraise_as_parameter_error(name, str(source)):
                    make_image_job(source, model)  # Raises if `model` cannot use `source`.
        if not model.can_encode:
            tab._check_needs_no_encoder(model)
        return tab, model

    def _check_needs_no_encoder(self, model: Model) -> None:
        jobs = sort_topologically(self.make_jobs(model).values())
        if self.needs_encoder or any(isinstance(job, EncodeJob) for job in jobs):
            raise UserError(
                tr(
                    "{tab} needs to encode an image, and {name} has no encoder. Pass encode= to "
                    "dd.wrap.",
                    tab=self.label,
                    name=model.name,
                )
            )

    @classmethod
    def from_values(
        cls,
        values: Mapping[str, Any],
        T: int = DEFAULT_NUM_TIMESTEPS,
        context: TabContext = EMPTY_CONTEXT,
    ) -> Self:
        """Create a tab from unvalidated `values`, for a schedule of `T` timesteps.

        Raises:
            UserError: If a setting name is unknown or its value is invalid.
        """
        specs = cls.get_specs(T, context)
        if cls.labeling_settings and values.keys() - set(cls.labeling_settings):
            labeling_values = {
                name: values[name] for name in cls.labeling_settings if name in values
            }
            specs = cls.from_values(labeling_values, T, context).get_labeled_specs(T)
        tab = cls.parse_values(values, specs)
        tab._context = context
        return tab

    def check_cost(self, model: Model, max_calls: int) -> None:
        """Raise `UserError` if the jobs need more than `max_calls` network evaluations (NFE).

        Decoding counts as the network evaluations of equal cost.
        """
        jobs = sort_topologically(self.make_jobs(model).values())
        call_count = sum(job.estimate_network_calls() for job in jobs)
        call_count *= model.guidance.network_call_count
        if model.autoencoder:
            calls_per_image = model.autoencoder.estimated_gflop / model.execution.estimated_gflop
            call_count += round(calls_per_image * sum(job.estimate_image_count() for job in jobs))
        if call_count <= max_calls:
            return
        cost_labels = [
            spec.label
            for spec in self.get_labeled_specs(model.schedule.T).values()
            if spec.role in ("steps", "step_counts", "cost")
        ]
        message = tr(
            "This run takes {call_count} network evaluations (NFE), and this server allows "
            "{max_calls} at a time.",
            call_count=call_count,
            max_calls=max_calls,
        )
        hint = tr(
            "Lower {controls}.",
            controls=join_with_template(tr("{first} or {second}"), cost_labels),
        )
        raise UserError(join_sentences(message, hint if cost_labels else ""))

    def build_viewer_scene(self, model: Model, results: Results) -> Scene:
        """Return the scene with every tile that the viewer shows decoded."""
        is_slow = model.autoencoder and model.autoencoder.estimated_gflop > MAX_PREVIEW_GFLOP
        return decode_scene(self.build_scene(model, results), model.decode_cached, bool(is_slow))

    # Export.

    @classmethod
    def list_formats(cls) -> list[str]:
        """Return the export formats that this tab supports."""
        return list_export_formats(cls.has_player, cls.has_curves)

    @classmethod
    def check_format(cls, format: str) -> None:
        """Raise `UserError` if `format` is not in `list_formats()`."""
        check_choice(
            tr("The format for {command}", command=cls.command), format, cls.list_formats()
        )

    def build_figure(self, model: Model, results: Results) -> Figure:
        """Build an exportable figure: the scene, a footer, and the record that `redo` reads.

        Args:
            model: The model that was passed to `make_jobs`.
            results: One finished `Trajectory` per job.
        """
        fingerprint = model.compute_fingerprint()
        record = Record(
            format=FORMAT,
            experiment=self.command,
            settings=self.model_dump(),
            model=model.name,
            model_identity=model.base.provenance.identity,
            overrides=model.overrides,
            label=model.guidance.label,
            scale=model.guidance.scale,
            precision=model.execution.precision,
            arithmetic=model.execution.compute_dtype,
            shared=model.execution.max_concurrency > 1,
            wrapped=bool(fingerprint),
            fingerprint=fingerprint,
            own_samplers=self.list_custom_samplers(),
        )
        model_entry = tr("Model: {name}", name=model.name)
        footer = join_with_dots(
            [
                model_entry,
                *self.list_model_notes(model),
                *self.format_footer_settings(model.schedule.T),
            ]
        )
        scene = self.build_scene(model, results)
        inputs = tuple(self.list_inputs(model))
        return Figure(
            scene, footer, record, results, model.schedule, self.text, inputs, model.decode_cached
        )

    def list_model_notes(self, model: Model) -> list[str]:
        """Return the footer's entries on the model's class, guidance scale and warnings."""
        return model.list_warnings()

    def format_footer_settings(self, T: int) -> list[str]:
        """Format the seeds, step counts and non-default scalar settings that have an effect."""
        descriptions, values = [], self.model_dump()
        omitted_names = {*self.list_unused_settings(), *self.self_evident_settings}
        for name, spec in self.get_labeled_specs(T).items():
            value = values[name]
            is_always_stated = spec.role in ("seed", "steps") or name in self.footer_settings
            is_relevant = is_always_stated or value != spec.default
            is_scalar = isinstance(value, int | float | str)
            if is_relevant and is_scalar and name not in omitted_names:
                descriptions.append(spec.describe_value(value))
        return descriptions

    @classmethod
    def list_image_settings(cls) -> list[str]:
        """Return the names of the settings whose value is an image."""
        return [name for name, spec in cls.get_specs().items() if spec.role == "image"]

    def list_images(self) -> list[ImageSource]:
        """Return the source of each image setting that has one."""
        return [source for name in self.list_image_settings() if (source := getattr(self, name))]

    def list_inputs(self, model: Model) -> list[Input]:
        """Return the checkpoint's files and the user's images, which no output may overwrite."""
        images = tuple(source for source in self.list_images() if isinstance(source, EmbeddedImage))
        return [*list_checkpoint_inputs(model), ImageInputs(images, model.image_shape)]


def define_seed(default: int | None, label: str, description: str) -> Any:
    """Declare a random seed in [0, MAX_SEED]."""
    return define_setting(default, label, description, low=0, high=MAX_SEED, role="seed")


def define_steps(default: int, label: str, description: str) -> Any:
    """Declare a step count in [1, T], where T is the length of the model's schedule."""
    return define_setting(default, label, description, low=1, role="steps")


def define_timestep(default: int, label: str, description: str, low: int = 0) -> Any:
    """Declare a timestep in [low, T − 1]. `default` assumes T = 1000 and is rescaled to T."""
    return define_setting(default, label, description, low=low, role="timestep")


def define_image(default: str, label: str, description: str) -> Any:
    """Declare an image source: an example such as "sample:6", or the user's image."""
    example_labels = {str(source): name for source, name in EXAMPLE_LABELS.items()}
    return define_setting(default, label, description, role="image", names=example_labels)


def define_eta(default: float) -> Any:
    """Declare DDIM's η in [0, 1]: 0 is deterministic, and 1 has DDPM's posterior variance."""
    return define_setting(default, "η", tr("0: deterministic; 1: DDPM"), low=0, high=1)


def define_spacing(default: str = "trailing") -> Any:
    """Declare a timestep spacing, one of the keys of `SPACINGS`."""
    return define_setting(default, tr("Spacing"), tr("Selection of the timesteps"), names=SPACINGS)
