"""Generate a video with diffusers' unchanged Wan pipeline, sharded by height, and check it against one process.

    meshfold run --ranks 3 --strict examples/video.py

It needs the extra `examples`. The models are small and have random weights, so the video is noise.
"""

import torch
from common import all_ranks, check, parser, say
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

import meshfold

TEXT_WIDTH = 32


def pipeline():
    torch.manual_seed(0)
    made = WanPipeline(
        tokenizer=None,
        text_encoder=None,
        transformer=WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=24, text_dim=TEXT_WIDTH, ffn_dim=64, num_layers=2
        ),
        vae=AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    )
    made.set_progress_bar_config(disable=True)
    return made


def generate(pipe, height, frames):
    generator = torch.Generator().manual_seed(1)
    wanted, unwanted = torch.randn(2, 1, 8, TEXT_WIDTH, generator=generator)
    return pipe(
        prompt_embeds=wanted,
        negative_prompt_embeds=unwanted,
        height=height,
        width=32,
        num_frames=frames,
        num_inference_steps=3,
        generator=generator,
        output_type="pt",
    ).frames


def main(mesh, options):
    size = (16 * mesh.size(), 5) if options.tiny else (208, 17)
    alone, pipe = generate(pipeline(), *size), pipeline()

    # The transformer's result is sharded, and so the scheduler's steps and the decoder are too.
    meshfold.shard_input(pipe.transformer, mesh, {"hidden_states": 3})

    video = generate(pipe, *size)
    check({"video": video}, {"video": alone})
    say(f"Each of {mesh.size()} ranks holds {list(video.to_local().shape)} of the video. The frames match one process.")


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    with all_ranks() as mesh:
        main(mesh, options)
