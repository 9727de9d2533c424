"""The autoencoder of a latent diffusion model."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.models.device import lock_device, measure_gflop
from ddim_demo.models.user_function import UserFunction
from ddim_demo.utils.errors import UserError

# Bounds the activations of one call. Stable Diffusion's decoder needs about 1.5 GB per 512×512.
MAX_PIXELS_PER_CALL = 512 * 512
MAX_BATCH_SIZE = 64


class Autoencoder:
    """Converts between latents (N, *latent_shape) and images (N, *image_shape) in [−1, 1].

    The constructor calls each function once, to find `image_shape` and to raise any shape error.

    Attributes:
        image_shape: The (C, H, W) of a decoded image.
        estimated_gflop: The cost of decoding one image.
        probe_outputs: The image that a fixed latent decodes to, and that image's latent.
        modules: The modules of `decode` and `encode`.
    """

    def __init__(
        self,
        decode: UserFunction,
        encode: UserFunction | None,
        latent_shape: tuple[int, ...],
        device: torch.device,
    ) -> None:
        self._decode, self._encode = decode, encode
        self.modules: list[nn.Module] = [
            function.module for function in (decode, encode) if function
        ]
        self._latent_shape, self._device = latent_shape, device
        # An image is freed with its latent, so the job cache's limit and expiry apply to it too.
        self._images_by_latent, self._lock = WeakTensorKeyDictionary(), threading.Lock()

        latent = sample_gaussian(latent_shape, [0]).to(device)
        image, self.estimated_gflop = measure_gflop(lambda: decode(latent), device)
        if image.ndim != 4 or image.shape[:2] not in ((1, 1), (1, 3)):
            raise UserError(
                f"decode must return images of shape (1, 1 or 3, H, W) for latents of shape "
                f"{tuple(latent.shape)}, got {tuple(image.shape)}."
            )
        self.image_shape, self.probe_outputs = tuple(image.shape[1:]), [image]
        images_per_call = MAX_PIXELS_PER_CALL // math.prod(self.image_shape[1:])
        self._batch_size = min(max(images_per_call, 1), MAX_BATCH_SIZE)
        if encode:
            self.probe_outputs.append(self.encode(image.clamp(-1, 1)))

    @property
    def has_encoder(self) -> bool:
        return self._encode is not None

    def decode(self, latents: Tensor) -> Tensor:
        return self._apply_in_batches(self._decode, latents, self.image_shape)

    def encode(self, images: Tensor) -> Tensor:
        assert self._encode is not None
        return self._apply_in_batches(self._encode, images, self._latent_shape)

    def decode_cached(self, latent_batches: Sequence[Tensor]) -> list[Tensor]:
        """Decode immutable CPU batches together. Each is decoded once for as long as it exists."""
        cache = self._images_by_latent
        with lock_device(self._device), self._lock:
            if new_batches := [latents for latents in latent_batches if latents not in cache]:
                # Different runs often share a state, such as x_T.
                latents, indices = torch.cat(new_batches).unique(dim=0, return_inverse=True)
                images = self.decode(latents).cpu()
                index_batches = indices.split([len(batch) for batch in new_batches])
                for batch, batch_indices in zip(new_batches, index_batches, strict=True):
                    cache[batch] = images[batch_indices]
            return [cache[latents] for latents in latent_batches]

    def count_cached_bytes(self, latents: Tensor) -> int:
        """Return the size of the images that `decode_cached` holds for `latents`."""
        images: Tensor | None = self._images_by_latent.get(latents)
        return 0 if images is None else images.nbytes

    def _apply_in_batches(
        self, function: UserFunction, x: Tensor, output_shape: tuple[int, ...]
    ) -> Tensor:
        outputs = []
        for batch in x.to(torch.promote_types(x.dtype, torch.float32)).split(self._batch_size):
            outputs.append(output := function(batch))
            if output.shape != (expected_shape := (len(batch), *output_shape)):
                raise UserError(
                    f"{function.name} must return shape {expected_shape} for an input of shape "
                    f"{tuple(batch.shape)}, got {tuple(output.shape)}."
                )
        return torch.cat(outputs)
