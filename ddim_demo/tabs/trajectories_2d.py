"""The "2-D paths" tab: two samplers on a Gaussian mixture, whose optimal ε̂ is analytic."""

import torch
from pydantic import field_validator
from torch import Tensor

from ddim_demo.diffusion.equivalences import Coordinates, compute_coordinate_scale
from ddim_demo.diffusion.samplers import DDIM, DDPM
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Schedule
from ddim_demo.figures.formatting import format_nfe, format_timestep, format_timestep_label
from ddim_demo.figures.frame_selection import find_nearest_timestep, select_keyframe_timesteps
from ddim_demo.figures.scene import Equation, Heading, Keyframe, PointCloud, Scene
from ddim_demo.images.strokes import NO_STROKES, parse_strokes
from ddim_demo.jobs.base import Job, Results, Trajectory
from ddim_demo.jobs.inputs import NoiseJob, PointsJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.models.base import Model
from ddim_demo.models.toy_models import MixtureModel, get_toy_model
from ddim_demo.models.toy_shapes import POINT_COUNT, SHAPE_NAMES, VIEW_HALF_WIDTH, Polyline, Shape
from ddim_demo.tabs.base import define_eta, define_seed, define_steps
from ddim_demo.tabs.coordinates import COORDINATE_TEXTS, POINT_SYMBOLS
from ddim_demo.tabs.density_2d import compute_density_grid, compute_score_arrows
from ddim_demo.tabs.notation import DDIM_SIGMA, DDIM_STEP, define_symbols
from ddim_demo.tabs.sampler_selection import DDPMComparisonTab, define_right_sampler
from ddim_demo.tabs.solver_notation import get_solver_notation
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_sentences, join_with_template, tr
from ddim_demo.utils.settings import define_setting

MAX_FRAME_COUNT = 200
MAX_TRAJECTORY_COUNT = 40
INLIER_RADIUS_IN_STDS = 3  # 99% of a 2-D Gaussian lies within this distance of its mean.
# In view units. It exceeds the view's diagonal, and keeps a segment that ends in the view within
# the ±32.767 that `SceneEncoder` can represent.
MAX_SEGMENT_LENGTH = 20


class Trajectories2D(DDPMComparisonTab):
    """Plot sampling paths on a 2-D Gaussian mixture, whose score is exact."""

    command = "paths"
    label = tr("2-D paths")
    has_player = True
    uses_network = False
    advanced_settings = ("sampler", "seed", "trails", "score", "guesses")
    static_site_values = {
        "shape": ("ring", "moons", "spiral"),
        "ddim_steps": (3, 10, 50),
        "eta": (0, 1),
        "coordinates": tuple(COORDINATE_TEXTS),
    }

    shape: Shape = define_setting("ring", tr("Shape"), tr("Data distribution"), names=SHAPE_NAMES)
    marks: str = define_setting(
        NO_STROKES, tr("Drawing"), tr("Click: point; drag: shape"), role="drawing"
    )
    ddpm_steps: int = define_steps(100, tr("DDPM steps"), tr("Left panel"))
    ddim_steps: int = define_steps(50, tr("DDIM steps"), tr("Right panel"))
    eta: float = define_eta(0.0)
    coordinates: Coordinates = define_setting(
        "x",
        tr("Coordinates"),
        tr("Same run, rescaled"),
        names={key: text.name for key, text in COORDINATE_TEXTS.items()},
    )
    sampler: str = define_right_sampler()
    seed: int = define_seed(0, tr("Seed"), tr("Initial noise and step noise"))
    trails: int = define_setting(
        4,
        tr("Paths drawn"),
        tr("Tracked points, out of {points}", points=POINT_COUNT),
        0,
        MAX_TRAJECTORY_COUNT,
    )
    score: bool = define_setting(True, tr("Show the score"), tr("Gradient of the log density"))
    guesses: bool = define_setting(True, tr("Show x̂₀"), tr("Prediction for each tracked point"))

    @field_validator("marks")
    @classmethod
    def _validate_strokes(cls, encoded_strokes: str) -> str:
        strokes = parse_strokes(encoded_strokes)
        max_coordinate = max(
            (max(point) for stroke in strokes for point in stroke.points), default=0
        )
        if max_coordinate > 100:
            raise UserError(
                tr(
                    "The drawing must have coordinates in [0, 100], got {coordinate}.",
                    coordinate=max_coordinate,
                )
            )
        point_count = sum(len(stroke.points) == 1 for stroke in strokes)
        if point_count > MAX_TRAJECTORY_COUNT:
            raise UserError(
                tr(
                    "The drawing must have at most {max_count} start points, got {count}. "
                    "Undo some.",
                    max_count=MAX_TRAJECTORY_COUNT,
                    count=point_count,
                )
            )
        return encoded_strokes if strokes else NO_STROKES

    def parse_polylines(self) -> list[Polyline]:
        """Return the strokes of `marks`, converted from canvas percentages to data coordinates."""
        return [
            tuple(
                (VIEW_HALF_WIDTH * (x / 50 - 1), VIEW_HALF_WIDTH * (1 - y / 50))
                for x, y in stroke.points
            )
            for stroke in parse_strokes(self.marks)
        ]

    def get_start_points(self) -> Polyline:
        """Return the single-point strokes, each of which is the x_T of one tracked trajectory."""
        return tuple(polyline[0] for polyline in self.parse_polylines() if len(polyline) == 1)

    def get_data_polylines(self) -> tuple[Polyline, ...]:
        """Return the longer strokes, which replace `shape` as the data distribution."""
        return tuple(polyline for polyline in self.parse_polylines() if len(polyline) > 1)

    def list_unused_settings(self) -> set[str]:
        return super().list_unused_settings() | ({"shape"} if self.get_data_polylines() else set())

    def get_builtin_model(self) -> MixtureModel:
        return get_toy_model(self.get_data_polylines() or self.shape)

    def make_jobs(self, model: Model) -> dict[str, SampleJob]:
        x_T_job: Job = NoiseJob(self.seed)
        if start_points := self.get_start_points():
            x_T_job = PointsJob(x_T_job, start_points)
        return {
            self.right_job_name: self.make_right_job(x_T_job, self.seed, MAX_FRAME_COUNT),
            "ddpm": SampleJob(x_T_job, DDPM(self.ddpm_steps), self.seed, MAX_FRAME_COUNT),
        }

    def build_scene(self, model: Model, results: Results) -> Scene:
        text = COORDINATE_TEXTS[self.coordinates]
        title = tr(
            "DDPM and {sampler} on a 2-D Gaussian mixture: {paths}",
            sampler=self.sampler_title,
            paths=text.title,
        )
        if not all(trajectory.frames for trajectory in results.values()):
            return Scene(title, [])
        mixture = self.get_builtin_model().mixture
        column_styles = {
            "ddpm": ("DDPM", "ddpm"),
            self.right_job_name: (self.format_right_title(), self.get_right_color()),
        }
        # `PointsJob` puts the user's start points last.
        tracked_indices = [
            *range(self.trails),
            *range(POINT_COUNT - len(self.get_start_points()), POINT_COUNT),
        ]
        timesteps = {
            name: [frame.t for frame in trajectory.frames] for name, trajectory in results.items()
        }
        trails = {
            name: self._compute_paths(trajectory, model.schedule)[:, tracked_indices]
            for name, trajectory in results.items()
        }

        def build_point_cloud(name: str, t: int) -> PointCloud:
            index = find_nearest_timestep(timesteps[name], t)
            frame = results[name].frames[index]
            is_final = frame.t == CLEAN_TIMESTEP
            subtitle = tr(
                "{calls}, {timestep}",
                calls=format_nfe(results[name].network_call_count),
                timestep=tr("samples") if is_final else format_timestep(frame.t),
            )
            show_x0 = self.guesses and not is_final
            scale = compute_coordinate_scale(self.coordinates, model.schedule.alpha_bar(frame.t))
            # y is 157·x at t = 999, so its view zooms with t. All tensors below are in view units.
            # x̂₀ is a point at ᾱ = 1, where all coordinates coincide, so only the zoom affects it.
            zoom, view_scale, view_trails = 1.0, scale, trails[name]
            if self.coordinates == "y":
                zoom, view_scale = 1 / scale, 1.0
                view_trails = _shorten_long_segments(view_trails[: index + 1] / zoom)
            return PointCloud(
                Heading(*column_styles[name], subtitle, literal=True),
                compute_density_grid(mixture, frame.t, view_scale),
                frame.x_t / view_scale,
                VIEW_HALF_WIDTH,
                view_trails,
                visible_frame_count=index + 1,
                arrows=compute_score_arrows(mixture, frame.t, view_scale) if self.score else None,
                x0_predictions=frame.x0_hat[0, tracked_indices] / zoom if show_x0 else None,
                footnote=self._format_legend(bool(tracked_indices), show_x0, zoom),
                # A click sets x_T, which is outside the view of y at most timesteps.
                canvas=self.coordinates != "y",
            )

        planned_timesteps = [
            job.get_frame_timesteps(model.schedule) for job in self.make_jobs(model).values()
        ]
        keyframes = [
            Keyframe(
                format_timestep_label(model.schedule, t, tr("final samples")),
                [build_point_cloud(name, t) for name in column_styles],
                t,
            )
            for t in select_keyframe_timesteps(*planned_timesteps)
        ]
        equations, symbols = self._get_notation()
        return Scene(
            title,
            panel_rows=[],
            keyframes=keyframes,
            static_rows=[keyframes[-1].panels],
            commentary=self.format_commentary(results),
            arrays={
                f"{name}_density": [
                    compute_density_grid(mixture, t).numpy() for t in timesteps[name]
                ]
                for name in column_styles
            },
            equations=equations,
            symbols=symbols,
        )

    def _get_notation(self) -> tuple[tuple[Equation, ...], str]:
        """Return the equations of the coordinates and the samplers, and the slide's symbols."""
        text = COORDINATE_TEXTS[self.coordinates]
        step_symbols: tuple[str, ...] = ()
        if self.sampler_factory is not DDIM:
            equations, step_symbols = get_solver_notation(self.sampler_factory)
        else:
            equations = (DDIM_STEP, DDIM_SIGMA) if self.eta else text.ddim_equations
        noise_keys = () if self.coordinates != "x" and self._shows_euler_steps() else ("z",)
        extra_symbols = *POINT_SYMBOLS, *text.symbols, *step_symbols
        symbols = define_symbols("s", "alpha_bar", "eps", *noise_keys, "nfe", extra=extra_symbols)
        return (*text.definitions, *equations), symbols

    def _shows_euler_steps(self) -> bool:
        return self.sampler_factory is DDIM and self.eta == 0

    def format_commentary(self, results: Results) -> str:
        """Return the "What to notice" text for possibly unfinished `results`."""
        explanation = COORDINATE_TEXTS[self.coordinates].explanation
        if self.coordinates != "x" and not self._shows_euler_steps():
            explanation = join_sentences(explanation, tr("Neither panel shows that sampler."))
        left, right = results["ddpm"], results[self.right_job_name]
        if left.output is None or right.output is None:
            return explanation
        measurement = tr(
            "Left and right: mean path length {left:.1f} and {right:.1f}; {left_fraction:.0%} and "
            "{right_fraction:.0%} of the samples are within {radius} std of a component "
            "(grey).",
            left=self._compute_mean_path_length(left),
            right=self._compute_mean_path_length(right),
            radius=INLIER_RADIUS_IN_STDS,
            left_fraction=self._compute_inlier_fraction(left),
            right_fraction=self._compute_inlier_fraction(right),
        )
        return join_sentences(explanation, measurement)

    def _format_legend(self, has_trails: bool, show_x0: bool, zoom: float) -> str:
        visibility = {
            tr("○ start  ● current"): has_trails,
            "× x̂₀": has_trails and show_x0,
            tr("→ score, ∇ log density"): self.score,
            tr(
                "axes ±{half_width:g}", half_width=round(zoom * VIEW_HALF_WIDTH, 1)
            ): self.coordinates == "y",
        }
        return join_with_template(
            "{first}  {second}", (entry for entry, is_visible in visibility.items() if is_visible)
        )

    def _compute_inlier_fraction(self, trajectory: Trajectory) -> float:
        """Return the fraction of final points within `INLIER_RADIUS_IN_STDS` of a component."""
        mixture = self.get_builtin_model().mixture
        distances = torch.cdist(trajectory.frames[-1].x_t[0], mixture.means).min(1).values
        return float((distances < INLIER_RADIUS_IN_STDS * mixture.spread).float().mean())

    def _compute_paths(self, trajectory: Trajectory, schedule: Schedule) -> Tensor:
        """Return the recorded positions in `coordinates`, of shape (frames, POINT_COUNT, 2)."""
        return torch.cat(
            [
                frame.x_t / compute_coordinate_scale(self.coordinates, schedule.alpha_bar(frame.t))
                for frame in trajectory.frames
            ]
        )

    def _compute_mean_path_length(self, trajectory: Trajectory) -> float:
        """Return the polyline length through the recorded frames, averaged over the points."""
        paths = self._compute_paths(trajectory, self.get_builtin_model().schedule)
        return float(paths.diff(dim=0).norm(dim=2).sum(0).mean())


def _shorten_long_segments(trails: Tensor) -> Tensor:
    """Move the start of each segment along it, until its length is at most `MAX_SEGMENT_LENGTH`.

    `SceneEncoder` clamps each coordinate separately, which would rotate a segment that enters the
    view from far outside. `trails` has shape (frames, trajectories, 2).
    """
    segments = trails.diff(dim=0)
    excess_fractions = (1 - MAX_SEGMENT_LENGTH / segments.norm(dim=2, keepdim=True)).clamp(min=0)
    return torch.cat([trails[:-1] + excess_fractions * segments, trails[-1:]])
