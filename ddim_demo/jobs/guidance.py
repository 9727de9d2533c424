"""A job wrapper that overrides the selected class label and guidance scale."""

from dataclasses import dataclass

from ddim_demo.jobs.base import Job, sort_topologically
from ddim_demo.models.base import Guidance, Model
from ddim_demo.models.guided import resolve_guidance


@dataclass(frozen=True)
class GuidanceJob(Job):
    """Run `job` and its dependencies with `label` and `scale`, ignoring the model's guidance."""

    job: Job
    label: str | None
    scale: float | None = None

    def resolve_model(self, model: Model) -> tuple[Model, Job]:
        return resolve_guidance(self.get_base_model(model), self.label, self.scale), self.job

    def get_base_model(self, model: Model) -> Model:
        """Return the unguided model to which `label` and `scale` are applied."""
        return model.base

    def list_dependencies(self) -> tuple[Job, ...]:
        return ()  # The dependencies of `job` run on the resolved model, not on the caller's.

    def estimate_image_count(self) -> int:
        return sum(job.estimate_image_count() for job in sort_topologically([self.job]))

    def estimate_network_calls(self) -> int:
        calls_per_prediction = Guidance(self.label, self.scale).network_call_count
        jobs = sort_topologically([self.job])
        return calls_per_prediction * sum(job.estimate_network_calls() for job in jobs)
