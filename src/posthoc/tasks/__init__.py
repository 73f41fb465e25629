"""Networks and methods put together as phases and samplers."""

BUILT_IN_TASKS = {
    "diffusion": "posthoc.tasks.diffusion.Diffusion",
}
