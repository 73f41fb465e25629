"""Networks and methods put together as phases and samplers."""

BUILT_IN_TASKS = {
    "diffusion": "posthoc.families.diffusion.task.Diffusion",
    "multi-view": "posthoc.families.diffusion.multi_view.MultiView",
    "few-step": "posthoc.families.diffusion.few_step.FewStep",
    "distill": "posthoc.families.distillation.task.Distill",
    "distill-pipeline": "posthoc.families.distillation.pipeline.DistillPipeline",
    "finetune": "posthoc.families.pipelines.finetune.Finetune",
    "pipeline": "posthoc.families.pipelines.task.PipelineTask",
    "adapter": "posthoc.families.pipelines.adapters.task.AdapterTask",
    "tokenizer": "posthoc.families.masked.tokenizer.Tokenizer",
    "masked": "posthoc.families.masked.task.Masked",
    "style": "posthoc.families.masked.style.Style",
    "gan": "posthoc.families.gan.task.Gan",
    "video-gan": "posthoc.families.gan.task.VideoGan",
    "long-video": "posthoc.families.long_video.task.LongVideo",
    "video-super-resolution": "posthoc.families.long_video.enlarger_task.VideoSuperResolution",
}
