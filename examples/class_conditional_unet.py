"""A class-conditional UNet, trained with label dropout for classifier-free guidance.

    python examples/class_conditional_unet.py IMAGE_DIRECTORY   # one subdirectory for each class
    ddim-demo --model examples/class_conditional_unet.py:load_model

The training loop is that of tutorial_unet.py.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from tutorial_unet import (
    DEVICE,
    EMBEDDING_SIZE,
    SCHEDULE,
    UNet,
    compute_loss,
    parse_arguments,
    train_network,
)

import ddim_demo as dd

WEIGHTS_PATH = Path("class_conditional.pth")
IMAGE_SIZE = 32
LABEL_DROPOUT = 0.1


def wrap_network(network: nn.Module, class_names: list[str]) -> dd.Model:
    """Describe a network that is called as network(x_t, t, y), where y has N class indices."""
    return dd.wrap(
        network,
        SCHEDULE,
        shape=(3, IMAGE_SIZE, IMAGE_SIZE),
        labels=class_names,  # Or the number of classes.
        null_label=len(class_names),  # Omit it if the network was trained without label dropout.
    )


def load_model() -> dd.Model:
    checkpoint = torch.load(WEIGHTS_PATH, map_location="cpu", weights_only=True)
    network = ConditionalUNet(len(checkpoint["class_names"])).to(DEVICE)
    network.load_state_dict(checkpoint["weights"])
    return wrap_network(network, checkpoint["class_names"])


class ConditionalUNet(nn.Module):
    """Adds a class embedding to the UNet's timestep embedding. The last index is the null class."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.unet, self.null_label = UNet(), class_count
        self.class_embedding = nn.Embedding(class_count + 1, EMBEDDING_SIZE)
        nn.init.normal_(self.class_embedding.weight, std=0.1)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        if self.training:
            y = y.masked_fill(torch.rand(len(y), device=y.device) < LABEL_DROPOUT, self.null_label)
        return self.unet.predict_output(x, self.unet.embed_timestep(t) + self.class_embedding(y))


def main() -> None:
    image_directory, image_paths, step_count = parse_arguments(WEIGHTS_PATH)
    # An image outside the subdirectories has the name "", and trains the null class.
    names = ["".join(path.relative_to(image_directory).parent.parts[:1]) for path in image_paths]
    class_names = sorted(set(names) - {""})
    if not class_names:
        raise SystemExit(f"{image_directory} must have a subdirectory of images for each class.")
    class_indices = torch.tensor([[*class_names, ""].index(name) for name in names])

    torch.manual_seed(0)
    network = ConditionalUNet(len(class_names)).to(DEVICE)
    model = wrap_network(network, class_names)
    images = torch.cat([dd.read_image(path, model) for path in image_paths])
    train_network(network, compute_loss, [images, class_indices], step_count)
    torch.save({"weights": network.state_dict(), "class_names": class_names}, WEIGHTS_PATH)


if __name__ == "__main__":
    main()
