"""Trains a LoRA adapter for an image diffusion model whose weights are paged, and draws a picture with it.

The model is any unconditional diffusers pipeline with a UNet, such as google/ddpm-cifar10-32. Without
--model it is a small random one, which needs no download and learns only the colours. The pictures are discs.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import diffusers
import peft
import torch

import torchspill


def save_a_random_pipeline(folder):
    blocks = {
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    }
    unet = diffusers.UNet2DModel(sample_size=16, block_out_channels=[64, 128], **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)


def discs(count, channels, size):
    across = torch.linspace(-1, 1, size)
    is_inside = across[:, None] ** 2 + across**2 < torch.rand(count, 1, 1, 1)
    return torch.where(is_inside, torch.linspace(1, -1, channels)[:, None, None], -1.0)


def main(args, scratch):
    torch.ones(1).cos()  # Sets MKL up on one thread. Otherwise, rarely, two runs differ in the last bits.
    torch.manual_seed(0)
    if args.model is None:
        save_a_random_pipeline(scratch)
    if args.plain:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(args.model or scratch)
    else:
        manager = torchspill.Manager(budget=args.budget)
        with manager.init():  # diffusers' own loader now reads the weights in place.
            pipeline = diffusers.DiffusionPipeline.from_pretrained(args.model or scratch)

    # From here on, nothing knows about torchspill.
    torch.manual_seed(0)
    unet, scheduler = pipeline.unet.requires_grad_(False), pipeline.scheduler
    adapted = peft.get_peft_model(unet, peft.LoraConfig(target_modules=["to_q", "to_v", "conv2", "conv_out"]))
    optimizer = torch.optim.AdamW([p for p in unet.parameters() if p.requires_grad], lr=args.lr, fused=True)
    for step in range(args.steps):
        pictures = discs(args.batch, unet.config.in_channels, unet.config.sample_size)
        noise, times = torch.randn_like(pictures), torch.randint(len(scheduler), (args.batch,))
        loss = (unet(scheduler.add_noise(pictures, noise, times), times).sample - noise).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}/{args.steps}  loss {loss.item():.9g}", flush=True)
    adapted.save_pretrained(args.output)
    pipeline(num_inference_steps=10).images[0].save(args.output / "sample.png")
    print(f"Saved the adapter and sample.png to {args.output}")
    if not args.plain:
        print(manager.report())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--budget", default="16MiB")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--output", type=Path, default=Path("adapter"))
    parser.add_argument("--plain", action="store_true", help="run the same without torchspill")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    try:
        with tempfile.TemporaryDirectory() as folder:
            main(arguments, folder)
    except (torchspill.TorchspillError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
