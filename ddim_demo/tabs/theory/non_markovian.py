"""The "What is non-Markovian" tab: the forward processes of DDPM and DDIM."""

from collections.abc import Iterator
from itertools import pairwise

from ddim_demo.diffusion.identities import compute_forward_coefficients
from ddim_demo.diffusion.samplers import DDIM
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Schedule
from ddim_demo.evaluation.metrics import compute_pixel_std
from ddim_demo.figures.formatting import format_step_count
from ddim_demo.figures.scene import Arrow, Diagram, Equation, Grid, Heading, Node, Scene, TileRow
from ddim_demo.figures.tiles import make_output_tile
from ddim_demo.jobs.base import Job, Results, decode_outputs
from ddim_demo.jobs.inputs import BatchJob, NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import DEFAULT_SEED, THEORY_GROUP, Tab, define_eta, define_seed
from ddim_demo.tabs.notation import define_symbols
from ddim_demo.utils.i18n import concatenate_phrases, join_sentences, tr
from ddim_demo.utils.settings import define_setting

ETAS = (1.0, 0.5, 0.2, 0.0)
NOISE_SEED_COUNT = 5
DIAGRAM_WIDTH, DIAGRAM_HEIGHT = 31, 21  # In units of the text height.
MAX_SKIPPED_NODE_COUNT = 3  # Per interval between two selected timesteps.
DDPM_FORWARD_STEP = Equation(
    tr("DDPM's forward step, from s to t"),
    r"x_t = \sqrt{\bar\alpha_t/\bar\alpha_s}\,x_s + \sqrt{1-\bar\alpha_t/\bar\alpha_s}\,z",
)
DDIM_FORWARD_MEAN = Equation(
    tr("Mean of DDIM's forward step"), r"\mathbb{E}[x_t \mid x_s, x_0] = a\,x_s + b\,x_0"
)
FORWARD_COEFFICIENTS = Equation(
    tr("Its coefficients; b = 0 at η = 1"),
    r"a = \dfrac{\sqrt{(1-\bar\alpha_s-\sigma^2)(1-\bar\alpha_t)}}{1-\bar\alpha_s},\;\;"
    r" b = \sqrt{\bar\alpha_t} - a\sqrt{\bar\alpha_s}",
)
TEXT = (
    concatenate_phrases(
        [
            tr(
                "**DDPM's forward process is Markovian.** From timestep $s$ to a higher $t$, it "
                "depends on $x_s$ alone:"
            ),
            DDPM_FORWARD_STEP.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr(
                "**DDIM's also depends on $x_0$.** Bayes' rule gives it from the DDIM step (Song "
                "et al., eq. 8):"
            ),
            DDIM_FORWARD_MEAN.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr("**Both have the same marginals.** At η = 1, $b$ is 0:"),
            FORWARD_COEFFICIENTS.to_markdown(),
        ]
    ),
)


class NonMarkovian(Tab):
    """Draw the forward processes of DDPM and DDIM, and sample one x_T at several η."""

    command = "markov"
    label = tr("What is non-Markovian")
    group = THEORY_GROUP
    text = TEXT
    static_site_values = {"eta": (0, 0.5, 1), "steps": (3, 5), "seed": ()}

    eta: float = define_eta(0.0)
    steps: int = define_setting(5, tr("Steps"), tr("Timesteps that a sampler visits"), 2, 6, "cost")
    seed: int = define_seed(DEFAULT_SEED, tr("Seed"), tr("Initial noise and step noise"))

    def get_timesteps(self, schedule: Schedule) -> list[int]:
        """Return the selected timesteps in descending order."""
        return schedule.levels(min(self.steps, schedule.T))

    def make_jobs(self, model: Model) -> dict[str, Job]:
        # Every batch element has the same x_T, and a different step-noise seed.
        x_T_job = BatchJob((NoiseJob(self.seed),) * NOISE_SEED_COUNT)
        steps = len(self.get_timesteps(model.schedule))
        return {f"eta_{eta:g}": SampleJob(x_T_job, DDIM(steps, eta), self.seed) for eta in ETAS}

    def build_scene(self, model: Model, results: Results) -> Scene:
        ascending_timesteps = self.get_timesteps(model.schedule)[::-1]
        alpha_bar = model.schedule.alpha_bar
        coefficients = [
            compute_forward_coefficients(self.eta, alpha_bar(t), alpha_bar(s))
            for s, t in pairwise(ascending_timesteps)
        ]
        diagram = self._build_diagram(ascending_timesteps, [b for _, b in coefficients])
        rows = [
            TileRow(
                f"η = {eta:g}",
                [
                    make_output_tile(trajectory, batch_index=index)
                    for index in range(NOISE_SEED_COUNT)
                ],
                "ddim",
            )
            for eta, trajectory in zip(ETAS, results.values(), strict=True)
        ]
        subtitle = tr(
            "{seeds} seeds of z, {steps}",
            seeds=NOISE_SEED_COUNT,
            steps=format_step_count(len(ascending_timesteps)),
        )
        commentary = tr(
            "Only DDIM's forward process at η < 1 is non-Markovian: sampling, from right to left, "
            "is a Markov chain for both."
        )
        if outputs := decode_outputs(model, results.values()):
            eta_1_std, *_, eta_0_std = (
                compute_pixel_std(output.clamp(-1, 1)) / 2 for output in outputs
            )
            measurement = tr(
                "The mean pixel std within a row is {eta_1_std:.2f} at η = 1, and {eta_0_std:.2f} "
                "at η = 0.",
                eta_1_std=eta_1_std,
                eta_0_std=eta_0_std,
            )
            commentary = join_sentences(commentary, measurement)
        return Scene(
            tr("DDIM's forward process: non-Markovian, with DDPM's marginals")
            if self.eta < 1
            else tr("DDIM's forward process at η = 1: Markovian, as DDPM's is"),
            [[diagram, Grid(Heading(tr("Samples from one x_T"), subtitle=subtitle), rows)]],
            commentary,
            arrays={"levels": ascending_timesteps, "weights": coefficients},
            equations=(DDPM_FORWARD_STEP, DDIM_FORWARD_MEAN, FORWARD_COEFFICIENTS),
            symbols=define_symbols(
                "x_0",
                "x_t",
                "x_T",
                "alpha_bar",
                "z",
                extra=(
                    tr("σ: std of a DDIM step's noise, proportional to η"),
                    tr("arc: dependence on x₀, with coefficient b"),
                ),
            ),
        )

    def _build_diagram(
        self, ascending_timesteps: list[int], x0_coefficients: list[float]
    ) -> Diagram:
        """Draw both forward chains, with an arc from x₀ wherever its coefficient b is nonzero."""
        timesteps = [CLEAN_TIMESTEP, *ascending_timesteps]
        x_positions = [
            1.6 + index * (DIAGRAM_WIDTH - 3.2) / len(ascending_timesteps)
            for index in range(len(timesteps))
        ]
        ddpm_y, ddim_y = 3.5, 15
        ddim_title = tr("DDIM, η = {eta:g}: a subsequence of timesteps", eta=self.eta)
        legend = tr("Dots: further timesteps, which DDIM skips.")
        nodes = [
            Node(0, 0.7, tr("DDPM: every timestep"), "ddpm", "title"),
            Node(0, 7.4, ddim_title, "ddim", "title"),
            Node(x_positions[0], ddim_y + 2.7, "b:", "muted", "text"),
            Node(DIAGRAM_WIDTH / 2, ddim_y + 5.2, legend, "muted", "text"),
        ]
        ddpm_nodes, ddim_nodes = (
            [
                Node(x, y, "x₀" if t == CLEAN_TIMESTEP else str(t), color, "large")
                for x, t in zip(x_positions, timesteps, strict=True)
            ]
            for y, color in ((ddpm_y, "ddpm"), (ddim_y, "ddim"))
        )
        nodes += [
            *ddpm_nodes,
            *ddim_nodes,
            *_make_skipped_nodes(timesteps, ddpm_nodes, y_offset=0),
            *_make_skipped_nodes(timesteps, ddim_nodes, y_offset=1.1),
        ]
        arrows = [Arrow(*pair) for chain in (ddpm_nodes, ddim_nodes) for pair in pairwise(chain)]
        for node, b in zip(ddim_nodes[2:], x0_coefficients, strict=True):
            depends_on_x0 = abs(b) > 1e-6
            label = f"{b:.2f}".replace("-", "−") if depends_on_x0 else "0"
            nodes.append(Node(node.x, ddim_y + 2.7, label, "foreground", "text"))
            if depends_on_x0:
                arrows.append(Arrow(ddim_nodes[0], node, is_curved=True))
        heading = Heading(tr("Forward process"))
        return Diagram(heading, DIAGRAM_WIDTH, DIAGRAM_HEIGHT, tuple(nodes), tuple(arrows))


def _make_skipped_nodes(timesteps: list[int], chain: list[Node], y_offset: float) -> Iterator[Node]:
    """Yield small nodes for the timesteps that are skipped between adjacent nodes of `chain`."""
    for (s, t), (left, right) in zip(pairwise(timesteps), pairwise(chain), strict=True):
        node_count = min(t - s - 1, MAX_SKIPPED_NODE_COUNT)
        for index in range(node_count):
            x = (left.x + right.x) / 2 + 0.55 * (index - node_count / 2)
            yield Node(x, left.y + y_offset, "", left.color, "small")
