"""Weight initialization: random, or transferred from a pretrained network."""

import torch
from torch import Tensor

from ddim_demo.models.unet.config import UNetConfig
from ddim_demo.models.unet.network import UNet

# Multiplies the default initialization of new input channels and class embeddings.
NEW_WEIGHT_SCALE = 0.02


def extend_config(config: UNetConfig, mirror: bool, labels: tuple[str, ...]) -> UNetConfig:
    """Return `config` extended with a mirrored input and class embeddings.

    Args:
        config: The base architecture. Its classes are discarded.
        mirror: Whether to add input channels for the horizontally flipped image.
        labels: Class names, to which a null class is added. Empty for an unconditional network.
    """
    values = config.model_dump(
        exclude_unset=True, by_alias=True, exclude={"num_class_embeds", "class_names"}
    )
    if mirror:
        values |= {"_mirrored_input": True, "in_channels": 2 * config.out_channels}
    if labels:
        values |= {"_labels": labels, "num_class_embeds": len(labels) + 1}
    return UNetConfig.parse(values)


@torch.no_grad()
def create_initial_network(config: UNetConfig, seed: int, source: UNet | None = None) -> UNet:
    """Create the network that training starts from.

    Args:
        config: The network's architecture.
        seed: Seed of the random initialization. The global generator is not advanced.
        source: A pretrained network to copy weights from, or None.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = UNet(config)
    for name, weight in network.named_parameters():
        if any(output_layer in name for output_layer in ("conv2.", "to_out.", "conv_out.")):
            weight.mul_(0.05)  # Each residual block starts close to the identity.
    if network.class_embedding:
        network.class_embedding.weight.mul_(NEW_WEIGHT_SCALE)
    if source:
        network.load_state_dict(_transfer_weights(source, network))
    return network


def _transfer_weights(source: UNet, target: UNet) -> dict[str, Tensor]:
    """Return a state dict with which `target` matches `source`, up to new inputs and classes."""
    weights = source.state_dict()
    conv_in_weight = NEW_WEIGHT_SCALE * target.conv_in.weight
    conv_in_weight[:, : source.config.in_channels] = source.conv_in.weight
    weights["conv_in.weight"] = conv_in_weight

    embeddings_by_label: dict[str, Tensor] = {}
    if source.class_embedding:
        # Fold the null embedding into the time embedding's bias, so that a zero class embedding
        # gives the unconditional prediction.
        source_table = weights.pop("class_embedding.weight")
        null_embedding = source_table[-1] if source.config.has_null_class else source_table.mean(0)
        bias = source.time_embedding.linear_2.bias
        weights["time_embedding.linear_2.bias"] = bias + null_embedding
        centered_table = source_table - null_embedding
        embeddings_by_label = dict(zip(source.config.labels, centered_table, strict=False))
    if target.class_embedding:
        weights["class_embedding.weight"] = target_table = target.class_embedding.weight.clone()
        for index, label in enumerate(target.config.labels):
            target_table[index] = embeddings_by_label.get(label, target_table[index])
    return weights
