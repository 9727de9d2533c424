"""A latent model with closed-form parts, which records what it decodes."""

import torch
import torch.nn.functional as F

import ddim_demo as dd

LATENT_SHAPE, IMAGE_SHAPE, SCALE_FACTOR = (4, 8, 8), (3, 32, 32), 4
CLASS_MEANS, DATA_STD = torch.tensor([0.5, -0.5, 0.0]), 0.3  # The last class is the null class.
SCHEDULE = dd.Schedule.linear()
ALPHA_BARS = torch.tensor([SCHEDULE.alpha_bar(t) for t in range(SCHEDULE.T)])


def predict_class_eps(x, t, y):
    """Return the optimal ε̂ for data from N(CLASS_MEANS[y], DATA_STD²)."""
    alpha_bar, mean = ALPHA_BARS[t].view(-1, 1, 1, 1), CLASS_MEANS[y].view(-1, 1, 1, 1)
    variance = alpha_bar * DATA_STD**2 + 1 - alpha_bar
    return (1 - alpha_bar).sqrt() * (x - alpha_bar.sqrt() * mean) / variance


def encode_by_pooling(images):
    pooled = F.avg_pool2d(images, SCALE_FACTOR)
    return torch.cat([pooled, pooled.mean(1, keepdim=True)], 1)


def decode_by_upsampling(latents):
    return F.interpolate(latents[:, :3], scale_factor=SCALE_FACTOR, mode="bilinear")


def make_latent_model(decoded_batches=None, **arguments):
    """Return the model. After its test call, each input of `decode` goes to `decoded_batches`."""
    batches = [] if decoded_batches is None else decoded_batches

    def decode(latents):
        batches.append(latents)
        return decode_by_upsampling(latents)

    defaults = {"decode": decode, "encode": encode_by_pooling}
    defaults |= {"labels": ["bright", "dark"], "null_label": 2}
    model = dd.wrap(predict_class_eps, SCHEDULE, LATENT_SHAPE, **defaults | arguments)
    batches.clear()
    return model
