"""Networks and methods put together as phases and samplers."""

BUILT_IN_TASKS = {
    "diffusion": "posthoc.tasks.diffusion.Diffusion",
    "multi-view": "posthoc.tasks.multi_view.MultiView",
    "few-step": "posthoc.tasks.few_step.FewStep",
    "distill": "posthoc.tasks.distill.Distill",
    "finetune": "posthoc.tasks.finetune.Finetune",
    "tokenizer": "posthoc.tasks.tokenizer.Tokenizer",
    "masked": "posthoc.tasks.masked.Masked",
    "style": "posthoc.tasks.style.Style",
    "gan": "posthoc.tasks.gan.Gan",
    "video-gan": "posthoc.tasks.gan.VideoGan",
    "long-video": "posthoc.tasks.long_video.LongVideo",
    "video-super-resolution": "posthoc.tasks.video_super_resolution.VideoSuperResolution",
}
