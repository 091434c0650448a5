"""Teach a Stable Diffusion pipeline one token from a few pictures, and export it for diffusers.

Only the token's row of the text encoder trains. Stock diffusers then loads the file with
`pipe.load_textual_inversion(file)`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, StableDiffusionPipeline
from diffusers.utils import load_image
from tqdm import trange

import slicenn.hf
import slicenn.torch as snn

PROMPTS = ("a photo of {}", "a picture of {}", "a close-up of {}", "a rendering of {}")


@torch.no_grad()
def encode(pipe, files):
    """The pictures' latents, at the size that the pipeline draws."""
    size = pipe.unet.config.sample_size * pipe.vae_scale_factor
    latents = []
    for file in files:
        pixels = pipe.image_processor.preprocess(load_image(str(file)), size, size, "crop")
        latents.append(pipe.vae.encode(pixels.to(pipe.device)).latent_dist.mean)
    return torch.cat(latents) * pipe.vae.config.scaling_factor


def denoising_loss(pipe, scheduler, latents, prompt):
    ids = pipe.tokenizer(prompt, padding="max_length", truncation=True, return_tensors="pt")
    text = pipe.text_encoder(ids.input_ids.to(pipe.device)).last_hidden_state
    noise = torch.randn_like(latents)
    time = torch.randint(scheduler.config.num_train_timesteps, (1,), device=pipe.device)
    guess = pipe.unet(scheduler.add_noise(latents, noise, time), time, text).sample
    if scheduler.config.prediction_type == "v_prediction":
        return F.mse_loss(guess, scheduler.get_velocity(latents, noise, time))
    return F.mse_loss(guess, noise)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", help="the name or folder of a Stable Diffusion 1 or 2 pipeline")
    parser.add_argument("pictures", nargs="+", type=Path, help="three to five, of one thing")
    parser.add_argument("--token", default="<thing>")
    parser.add_argument("--like", default="toy", help="a word to start from")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=2e-3)
    parser.add_argument("--output", type=Path, default="token.safetensors")
    args = parser.parse_args(arguments)
    if missing := [file for file in args.pictures if not file.is_file()]:
        parser.error(f"{missing[0]}: no such picture")
    if args.output.suffix != ".safetensors" or not args.output.parent.is_dir():
        parser.error("--output must end in .safetensors, in a folder that exists")

    torch.manual_seed(0)
    pipe = StableDiffusionPipeline.from_pretrained(args.pipeline)
    pipe.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    scheduler = DDPMScheduler.from_config(pipe.scheduler.config)
    latents = encode(pipe, args.pictures)

    encoder, tokenizer = pipe.text_encoder, pipe.tokenizer
    slicenn.hf.add_tokens(encoder, tokenizer, [args.token], init={args.token: args.like})
    snn.train_only(encoder, "new")
    pipe.unet.requires_grad_(False)
    optimizer = torch.optim.Adam(encoder.parameters(), args.rate)
    for step in (progress := trange(args.steps, desc="Training")):
        prompt = PROMPTS[torch.randint(len(PROMPTS), ())].format(args.token)
        loss = denoising_loss(pipe, scheduler, latents[[step % len(latents)]], prompt)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")

    slicenn.hf.export_textual_inversion(encoder, tokenizer, args.output)
    print(f"Wrote {args.token} to {args.output}, in {args.output.stat().st_size:,} bytes.")
    return pipe


if __name__ == "__main__":
    main()
