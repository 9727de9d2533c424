"""The figure of `dd.compare`, implemented as a tab that is not on the page."""

from dataclasses import replace

from ddim_demo.diffusion.sampling import get_timesteps
from ddim_demo.figures.comparison import SamplerColumn, build_comparison_scene
from ddim_demo.figures.scene import Scene
from ddim_demo.figures.style import get_sampler_color
from ddim_demo.jobs.base import Results
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob, get_max_frame_count
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import define_seed
from ddim_demo.tabs.compare import Compare
from ddim_demo.tabs.named_samplers import NamedSamplers
from ddim_demo.tabs.notation import DDIM_SIGMA, DDIM_STEP, PREDICTED_X0, define_symbols
from ddim_demo.utils.i18n import tr


class SamplerComparison(NamedSamplers):
    """One column per named sampler, all from the same x_T."""

    command = "side_by_side"
    label = tr("Compare")
    has_player = True

    seed: int = define_seed(0, tr("Seed"), tr("Initial noise"))
    noise_seed: int | None = Compare.model_fields["noise_seed"]  # type: ignore[assignment]
    frames: int = Compare.model_fields["frames"]  # type: ignore[assignment]
    show_eps: bool = Compare.model_fields["show_eps"]  # type: ignore[assignment]

    def make_jobs(self, model: Model) -> dict[str, SampleJob]:
        noise_seed = self.seed if self.noise_seed is None else self.noise_seed
        return self.make_sample_jobs(NoiseJob(self.seed), noise_seed, get_max_frame_count(model))

    def build_scene(self, model: Model, results: Results) -> Scene:
        columns = [
            SamplerColumn(
                spec.name,
                get_sampler_color(spec.kind),
                job.get_frame_timesteps(model.schedule),
                results[name],
                len(get_timesteps(job.sampler, model.schedule)),
            )
            for spec, (name, job) in zip(self.samplers, self.make_jobs(model).items(), strict=True)
        ]
        title = tr("Sampling trajectories from the same initial noise")
        if len(columns) == 1:
            title = tr("Sampling trajectory from noise to image")
        scene = build_comparison_scene(title, columns, model.schedule, self.frames, self.show_eps)
        equations, symbol_keys = [PREDICTED_X0], ["x_t", "x0_hat", "x_0", "eps", "alpha_bar"]
        if any(spec.kind in ("ddim", "ddpm") for spec in self.samplers):
            equations += [DDIM_STEP, DDIM_SIGMA]
            symbol_keys += ["s", "z"]
        return replace(scene, equations=equations, symbols=define_symbols(*symbol_keys, "nfe"))
