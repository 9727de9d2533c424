"""An optional metric: the kernel distance between DINOv2 features. It downloads the network."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_demo.evaluation.kernel_distance import (
    compute_kernel_distance,
    compute_within_set_mean,
    estimate_sample_terms,
)
from ddim_demo.evaluation.metrics import DistanceMetric, Estimate, estimate_floor_from_halves
from ddim_demo.models.checkpoint.hub import disable_hub_telemetry
from ddim_demo.models.device import has_fast_bfloat16
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr

HUB_ID = "facebook/dinov2-small"
INPUT_SIZE = 224
BATCH_SIZE = 8
IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]


class Dinov2Distance(DistanceMetric):
    """The squared MMD between DINOv2 features. The constructor loads the network onto `device`.

    Raises:
        UserError: If `transformers` cannot be imported.
    """

    title = "DINOv2 kernel"
    # The distance's scale depends on the dataset, so no difference is known to be negligible.
    margin = 0

    def __init__(self, device: torch.device) -> None:
        try:
            from transformers import AutoModel
        except ImportError as error:
            raise UserError(
                tr(
                    "measure='dinov2' requires the transformers package. Run pip install "
                    "transformers. {error}",
                    error=str(error),
                )
            ) from None
        with disable_hub_telemetry():
            self._network = AutoModel.from_pretrained(HUB_ID).eval().to(device)
        self._device = device

    @torch.no_grad()
    def extract_features(self, images: Tensor) -> Tensor:
        feature_batches = []
        for batch in (images / 2 + 0.5).split(BATCH_SIZE):
            batch = F.interpolate(batch, INPUT_SIZE, mode="bicubic")
            batch = ((batch - IMAGENET_MEAN) / IMAGENET_STD).to(self._device)
            with torch.autocast("cpu", enabled=has_fast_bfloat16(torch.device("cpu"))):
                feature_batches.append(self._network(batch).pooler_output.float().cpu())
        return torch.cat(feature_batches)

    def summarize_reference(self, features: Tensor) -> tuple[Tensor, float]:
        return features, compute_within_set_mean(features)

    def estimate_distance(self, features: Tensor, reference: tuple[Tensor, float]) -> Estimate:
        reference_features, reference_term = reference
        sample_terms = estimate_sample_terms(features, reference_features)
        return Estimate(sample_terms.value + reference_term, sample_terms.error)

    def estimate_noise_floor(self, reference_features: Tensor, sample_count: int) -> Estimate:
        return estimate_floor_from_halves(
            compute_kernel_distance, reference_features, sample_count, exponent=1
        )
