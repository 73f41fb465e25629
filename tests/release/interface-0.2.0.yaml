# What posthoc 0.2.0 offers. Written by interface.py; nothing here may go.
# Left out by hand, since the manual never showed them: solve's edit, encode_captions' details, and open_data's keywords.
commands:
  posthoc: [--version]
  posthoc train: [argument 0, argument 1, many of 1, --out=, --check]
  posthoc sweep: [argument 0, argument 1, many of 1, --calls=, --out=, --budget=, --minutes=, --metric=, --features=,
    --feature-size=, --ref=, --text=, --context=, --data=, --caption=, --score=, --examples=, --confirm=, --recompute=,
    --command=, --minimize, --maximize, --base=, --soup, --passes=, --inprefix=, --instd=, --training_batch=, --training-batch=,
    --sigma_rels=, --sigma-rels=, --update_every=, --update-every=, --key=, --step_pattern=, --step-pattern=, --skip-bad,
    --skip_bad, --tensorwise, --device=, --json]
  posthoc sample: [argument 0, --seeds=, --out=, --grid=, --class=, --prompt=, --prompts=, --image=, --mask=, --strength=,
    --interpolate=, --style-guidance=, --base=, --force-base, --frames=, --fps=, --format=, --format=mp4, --format=gif,
    --batch=, --std=, --at=, --calls=, --guidance=, --guide=, --guide-at=, --guide-std=, --then=, --steps=, --set=,
    --precision=, --precision=fp32, --precision=bf16, --precision=fp16, --device=]
  posthoc eval: [argument 0, --ref=, --sources=, --features=, --feature-size=, --feature-weights=, --images=, --ref-images=,
    --resolution=, --frames=, --save-stats=, --batch=, --json, --std=, --at=, --calls=, --guidance=, --guide=, --guide-at=,
    --guide-std=, --then=, --steps=, --set=, --precision=, --precision=fp32, --precision=bf16, --precision=fp16,
    --device=]
  posthoc compare: [argument 0, many of 0, --ref=, --images=, --ref-images=, --calls=, --metric=, --features=, --feature-size=,
    --feature-weights=, --csv=, --plot=, --batch=, --device=, --json]
  posthoc reconstruct: [--indir=, --outdir=, --outstd=, --outdecay=, --outhalflife=, --outwindow=, --last=, --best=,
    --maximize, --minimize, --warmup=, --outkimg=, --at=, --outprefix=, --format=, --format=same, --format=safetensors,
    --dtype=, --dtype=float32, --dtype=float16, --dtype=bfloat16, --rank=, --solver=, --solver=drift, --solver=paper,
    --skip, --batch=, --device=, --inprefix=, --instd=, --training_batch=, --training-batch=, --sigma_rels=, --sigma-rels=,
    --update_every=, --update-every=, --key=, --step_pattern=, --step-pattern=, --skip-bad, --skip_bad, --tensorwise,
    --json]
  posthoc inspect: [argument 0, --inprefix=, --instd=, --training_batch=, --training-batch=, --sigma_rels=, --sigma-rels=,
    --update_every=, --update-every=, --key=, --step_pattern=, --step-pattern=, --skip-bad, --skip_bad, --tensorwise,
    --json]
  posthoc compact: [argument 0, --keep=, --out=, --delete, --outstd=, --at=, --inprefix=, --instd=, --training_batch=,
    --training-batch=, --sigma_rels=, --sigma-rels=, --update_every=, --update-every=, --key=, --step_pattern=,
    --step-pattern=, --skip-bad, --skip_bad, --tensorwise, --json]
  posthoc export: [argument 0, --to=, --to=diffusers, --to=lora, --to=kohya, --to=safetensors, --out=, --dtype=,
    --dtype=float32, --dtype=float16, --dtype=bfloat16, --std=, --at=, --calls=, --guidance=, --guide=, --guide-at=,
    --guide-std=, --then=, --steps=, --set=, --precision=, --precision=fp32, --precision=bf16, --precision=fp16,
    --device=]
  posthoc data: []
  posthoc data check: [argument 0, argument 1, many of 1, --resolution=, --channels=, --workers=, --frames=, --sheet=,
    --strict, --json]
  posthoc data encode: [argument 0, argument 1, many of 1, --resolution=, --channels=, --workers=, --vae=, --edm2-pixels,
    --tokenizer=, --text-encoder=, --text-length=, --truncate-text, --flip, --batch=, --device=, --skip-bad, --json]
  posthoc data pack: [argument 0, argument 1, many of 1, --resolution=, --channels=, --workers=, --frames=, --out=,
    --skip-bad]
  posthoc convert: [argument 0, --out=, --tokenizer=, --text-encoder=, --text-length=, --heads=, --base=, --then=]
  posthoc feedback: [argument 0, argument 1, many of 1, --prompts=, --out=, --each=, --keep=, --by-hand]
keys:
  any task: [task, model, loss, sample, train, train.samples, train.batch, train.micro_batch, train.seed, train.device,
    train.precision, train.precision=fp32, train.precision=bf16, train.precision=fp16, train.tf32, train.cudnn_benchmark,
    train.deterministic, train.parallel, train.parallel=ddp, train.parallel=fsdp, train.gather_precision, train.gather_precision=fp32,
    train.gather_precision=bf16, train.compile, train.activation_checkpointing, train.clip_norm, train.max_skipped,
    train.time_limit, train.timeout, checkpoint, checkpoint.every, checkpoint.keep, checkpoint.max_gap, snapshot,
    snapshot.every, snapshot.dtype, snapshot.dtype=float32, snapshot.dtype=float16, snapshot.dtype=bfloat16, snapshot.plain,
    ema, ema.stds, ema.every, ema.offload, log, log.every, log.tensorboard, log.wandb, log.project, data, data.path,
    data.target, data.params, data.subset, data.split, data.encoding, data.image_column, data.label_column, data.caption_column,
    data.labels, data.captions, data.flip, data.fit, data.fit=crop, data.fit=pad, data.fit=stretch, data.background,
    data.transforms, data.transforms.scale_subject, data.transforms.scale_subject.factor, data.transforms.outline,
    data.transforms.outline.color, data.transforms.outline.width, data.transforms.contour, data.transforms.contour.color,
    data.transforms.contour.color=random, data.transforms.contour.width, data.transforms.contour.probability, data.transforms.contour.reference_only,
    data.transforms.composite, data.transforms.composite.color, data.transforms.composite.color=random, data.transforms.composite.color=random_grey,
    data.transforms.blob, data.transforms.blob.sigma, data.transforms.blob.keep_subject, data.frame_spacing, data.fps,
    data.skip_bad, data.source, data.source.shrink, data.source.path, data.source.ending, data.source.resolution,
    data.source.channels, data.source.channels=1, data.source.channels=3, data.source.channels=4, data.objects,
    data.objects=views, data.objects=maps, data.objects=False, data.references, data.resolution, data.resolution=native,
    data.channels, data.channels=1, data.channels=3, data.channels=4, data.frames, data.holdout, data.sets, data.sets.path,
    data.sets.target, data.sets.params, data.sets.subset, data.sets.split, data.sets.encoding, data.sets.image_column,
    data.sets.label_column, data.sets.caption_column, data.sets.labels, data.sets.captions, data.sets.flip, data.sets.fit,
    data.sets.fit=crop, data.sets.fit=pad, data.sets.fit=stretch, data.sets.background, data.sets.transforms, data.sets.transforms.scale_subject,
    data.sets.transforms.scale_subject.factor, data.sets.transforms.outline, data.sets.transforms.outline.color,
    data.sets.transforms.outline.width, data.sets.transforms.contour, data.sets.transforms.contour.color, data.sets.transforms.contour.color=random,
    data.sets.transforms.contour.width, data.sets.transforms.contour.probability, data.sets.transforms.contour.reference_only,
    data.sets.transforms.composite, data.sets.transforms.composite.color, data.sets.transforms.composite.color=random,
    data.sets.transforms.composite.color=random_grey, data.sets.transforms.blob, data.sets.transforms.blob.sigma,
    data.sets.transforms.blob.keep_subject, data.sets.frame_spacing, data.sets.fps, data.sets.skip_bad, data.sets.source,
    data.sets.source.shrink, data.sets.source.path, data.sets.source.ending, data.sets.source.resolution, data.sets.source.channels,
    data.sets.source.channels=1, data.sets.source.channels=3, data.sets.source.channels=4, data.sets.objects, data.sets.objects=views,
    data.sets.objects=maps, data.sets.objects=False, data.sets.references, data.sets.weight, data.workers, data.prefetch,
    data.memory, networks, networks.target, networks.params, networks.freeze, networks.dtype, networks.dtype=float32,
    networks.dtype=float16, networks.dtype=bfloat16, networks.weights, networks.weights_prefix, networks.stds, networks.optimizer,
    networks.schedule, networks.schedule.kind, networks.schedule.kind=constant, networks.schedule.kind=cosine, networks.schedule.kind=linear,
    networks.schedule.kind=wsd, networks.schedule.kind=inverse_sqrt, networks.schedule.warmup, networks.schedule.decay_start,
    networks.schedule.final, optimizer, optimizer.lr, optimizer.betas, optimizer.eps, optimizer.weight_decay, optimizer.params,
    optimizer.name, optimizer.name=adam, optimizer.name=adamw, optimizer.name=sgd, optimizer.name=muon, optimizer.target,
    optimizer.groups, optimizer.groups.lr, optimizer.groups.betas, optimizer.groups.eps, optimizer.groups.weight_decay,
    optimizer.groups.params, optimizer.groups.match, schedule, schedule.kind, schedule.kind=constant, schedule.kind=cosine,
    schedule.kind=linear, schedule.kind=wsd, schedule.kind=inverse_sqrt, schedule.warmup, schedule.decay_start,
    schedule.final, preview, preview.every, preview.count, score, score.every, score.images, score.held_out_images,
    score.final_images, sweep, sweep.enabled, sweep.calls, sweep.metric, sweep.features, sweep.feature_size, sweep.feature_weights,
    sweep.reference, sweep.reference_images, sweep.budget, sweep.time_limit, sweep.final_images, sweep.screen_images,
    sweep.stds, sweep.times, sweep.guidance, sweep.options, sweep.guide, sweep.autoguidance, sweep.guide_times,
    sweep.guide_stds, sweep.groups, sweep.pictures, sweep.picture_lengths, sweep.batch, sweep.precision, sweep.precision=fp32,
    sweep.precision=bf16, sweep.precision=fp16, sweep.memory]
  diffusion: [model.channels, model.multipliers, model.blocks, model.attention, model.head_channels, model.dropout,
    model.noise_channels, model.embedding_channels, model.label_balance, model.concat_balance, model.residual_balance,
    model.attention_balance, model.clip, model.sigma_data, model.logvar_channels, model.vae, model.latent_mean,
    model.latent_std, model.architecture, model.architecture=edm2, loss.label_dropout, loss.source_dropout, loss.corruption,
    loss.corruption.probability, loss.corruption.zoom, loss.corruption.unequal_zoom, loss.corruption.rotation, loss.corruption.shift,
    loss.corruption.noise, loss.corruption.blur, loss.objective, loss.objective=edm, loss.log_sigma_mean, loss.log_sigma_std,
    sample.solver, sample.solver=heun, sample.solver=euler, sample.solver=dpm++, sample.steps, sample.sigma_min,
    sample.sigma_max, sample.rho, sample.churn, sample.churn_min, sample.churn_max, sample.churn_noise, sample.guidance,
    sample.guidance_interval, sample.vae]
  multi-view: [model.channels, model.multipliers, model.blocks, model.attention, model.head_channels, model.dropout,
    model.noise_channels, model.embedding_channels, model.label_balance, model.concat_balance, model.residual_balance,
    model.attention_balance, model.clip, model.sigma_data, model.logvar_channels, model.vae, model.latent_mean,
    model.latent_std, model.architecture, model.architecture=edm2, model.across_views, loss.label_dropout, loss.source_dropout,
    loss.corruption, loss.corruption.probability, loss.corruption.zoom, loss.corruption.unequal_zoom, loss.corruption.rotation,
    loss.corruption.shift, loss.corruption.noise, loss.corruption.blur, loss.objective, loss.objective=edm, loss.log_sigma_mean,
    loss.log_sigma_std, sample.solver, sample.solver=heun, sample.solver=euler, sample.solver=dpm++, sample.steps,
    sample.sigma_min, sample.sigma_max, sample.rho, sample.churn, sample.churn_min, sample.churn_max, sample.churn_noise,
    sample.guidance, sample.guidance_interval, sample.vae]
  few-step: [model.channels, model.multipliers, model.blocks, model.attention, model.head_channels, model.dropout,
    model.noise_channels, model.embedding_channels, model.label_balance, model.concat_balance, model.residual_balance,
    model.attention_balance, model.clip, model.sigma_data, model.logvar_channels, model.vae, model.latent_mean,
    model.latent_std, model.architecture, model.architecture=edm2, loss.label_dropout, loss.source_dropout, loss.corruption,
    loss.corruption.probability, loss.corruption.zoom, loss.corruption.unequal_zoom, loss.corruption.rotation, loss.corruption.shift,
    loss.corruption.noise, loss.corruption.blur, loss.objective, loss.objective=edm, loss.log_sigma_mean, loss.log_sigma_std,
    sample.solver, sample.solver=euler, sample.steps, sample.sigma_min, sample.sigma_max, sample.rho, sample.churn,
    sample.churn_min, sample.churn_max, sample.churn_noise, sample.guidance, sample.guidance_interval, sample.vae]
  distill: [model.teacher, model.teacher_settings, model.calls, model.middle_sigma, loss.pairs, loss.contrast, sample.vae]
  finetune: [model.base, model.lora, model.lora.rank, model.lora.alpha, model.lora.targets, model.lora.dropout,
    model.frozen_dtype, model.frozen_dtype=float32, model.frozen_dtype=float16, model.frozen_dtype=bfloat16, loss.snr_gamma,
    loss.caption_dropout, sample.scheduler, sample.scheduler=own, sample.scheduler=ddim, sample.scheduler=ddpm,
    sample.scheduler=dpm++, sample.steps, sample.guidance, sample.lora_scale, sample.negative_prompt, sample.prompts]
  tokenizer: [model.channels, model.blocks, model.attention, model.mid_attention, model.groups, model.decoder_norm,
    model.decoder_norm=group, model.decoder_norm=spatial, model.codes, model.code_dim, model.latent_channels, model.black,
    model.black=-1, model.black=0, loss.commitment, loss.revive_after, loss.adversarial, loss.adversarial.r1_gamma,
    loss.adversarial.r1_every, loss.adversarial.augment, loss.adversarial.augment.color, loss.adversarial.augment.shift,
    loss.adversarial.augment.cutout, loss.adversarial.augment.stretch, loss.adversarial.adaptive, loss.adversarial.adaptive.target,
    loss.adversarial.adaptive.start, loss.adversarial.adaptive.limit, loss.adversarial.adaptive.ramp, loss.adversarial.adaptive.geometry,
    loss.adversarial.adaptive.color, loss.adversarial.start, loss.adversarial.weight, loss.adversarial.discriminator,
    loss.adversarial.discriminator.channels, loss.adversarial.discriminator.max_channels, loss.adversarial.discriminator.blocks]
  masked: [model.width, model.depth, model.heads, model.dropout, model.tokenizer, model.condition, model.condition=auto,
    model.condition=text, model.condition=class, model.condition=none, model.text_encoder, model.text_length, model.truncate_text,
    model.cache_text, loss.smoothing, loss.condition_dropout, sample.steps, sample.temperature, sample.guidance,
    sample.prompts]
  style: [model.base, model.phrase, model.rank, model.shared, loss.smoothing, sample.style_guidance, sample.guidance,
    sample.steps, sample.temperature, sample.prompts]
  gan: [model.latent_dim, model.generator, model.generator.channels, model.generator.max_channels, model.generator.blocks,
    model.discriminator, model.discriminator.channels, model.discriminator.max_channels, model.discriminator.blocks,
    loss.r1_gamma, loss.r1_every, loss.augment, loss.augment.color, loss.augment.shift, loss.augment.cutout, loss.augment.stretch,
    loss.adaptive, loss.adaptive.target, loss.adaptive.start, loss.adaptive.limit, loss.adaptive.ramp, loss.adaptive.geometry,
    loss.adaptive.color]
  video-gan: [model.latent_dim, model.generator, model.generator.channels, model.generator.max_channels, model.generator.blocks,
    model.discriminator, model.discriminator.channels, model.discriminator.max_channels, model.discriminator.blocks,
    model.motion_windows, model.motion_channels, model.sprites, loss.r1_gamma, loss.r1_every, loss.augment, loss.augment.color,
    loss.augment.shift, loss.augment.cutout, loss.augment.stretch, loss.adaptive, loss.adaptive.target, loss.adaptive.start,
    loss.adaptive.limit, loss.adaptive.ramp, loss.adaptive.geometry, loss.adaptive.color]
  long-video: [model.generator, model.generator.noise, model.generator.noise.channels, model.generator.noise.filters,
    model.generator.noise.shortest, model.generator.noise.longest, model.generator.style_dim, model.generator.style_gain,
    model.generator.slow_colors, model.generator.temporal, model.generator.spatial, model.generator.enlarging, model.discriminator,
    model.discriminator.channels, model.discriminator.reach, model.discriminator.head, model.pyramid, model.pyramid.channels,
    model.pyramid.max_channels, model.pyramid.blocks, loss.r1_gamma, loss.r1_every, loss.augment, loss.augment.color,
    loss.augment.shift, loss.augment.cutout, loss.augment.stretch, loss.adaptive, loss.adaptive.target, loss.adaptive.start,
    loss.adaptive.limit, loss.adaptive.ramp, loss.adaptive.geometry, loss.adaptive.color]
  video-super-resolution: [model.latent_dim, model.context, model.generator, model.generator.widths, model.generator.style_dim,
    model.generator.margin, model.generator.alias_free, model.generator.residual, model.discriminator, model.discriminator.channels,
    loss.r1_gamma, loss.r1_every, loss.augment, loss.augment.color, loss.augment.shift, loss.augment.cutout, loss.augment.stretch,
    loss.adaptive, loss.adaptive.target, loss.adaptive.start, loss.adaptive.limit, loss.adaptive.ramp, loss.adaptive.geometry,
    loss.adaptive.color, loss.corruption, loss.corruption.probability, loss.corruption.zoom, loss.corruption.unequal_zoom,
    loss.corruption.rotation, loss.corruption.shift, loss.corruption.noise, loss.corruption.blur, loss.source_dropout,
    loss.pixel, loss.flicker]
recipes: [diffusion, digits, digits-distill, digits-flow, digits-masked, digits-tokenizer, digits-video-gan, distill,
  edm2-img512-l, edm2-img512-m, edm2-img512-s, edm2-img512-xl, edm2-img512-xs, edm2-img512-xxl, edm2-img512-xxs,
  edm2-img64-s, fashion-distill, fashion-flow, fashion-gan, fashion-masked, fashion-mnist, fashion-style, fashion-super-resolution,
  fashion-tokenizer, finetune, finetune-full, finetune-large, flow, gan, long-video, long-video-small, masked, multi-view,
  multi-view-maps, muse-cc3m, muse-imagenet, objects, objects-maps, sit-b2, style, styledrop, super-resolution,
  tokenizer, video-gan, video-super-resolution, video-super-resolution-small]
python:
  posthoc.Averager: [model, stds=, '*', decays=, half_lives=, warmup=, every=, device=, buffers=]
  posthoc.Estimate: [value, influence=]
  posthoc.Format: [name, recognises, open]
  posthoc.Metric: []
  posthoc.Model: null
  posthoc.Noise: [keys]
  posthoc.Phase: [name, networks, loss, every=, weight=, start=, fresh_batch=]
  posthoc.PosthocError: null
  posthoc.PosthocWarning: null
  posthoc.Range: [low, high, log=, limits=, with_calls=]
  posthoc.Run: null
  posthoc.Section: null
  posthoc.Setup: [spec, model=, loss=, networks=, facts=, open_model=, rebuild_model=]
  posthoc.SolverConfig: null
  posthoc.Step: [noise, global_noise, time=, logged=]
  posthoc.Task: [setup]
  posthoc.compare: [models, ref, '*', images=, ref_images=, calls=, metric=, features=, feature_size=, feature_weights=,
    csv=, plot=, batch=, device=, show=]
  posthoc.evaluate: [model, ref, '*', images=, ref_images=, sources=, features=, feature_size=, feature_weights=,
    resolution=, frames=, save_stats=, batch=, device=, show=]
  posthoc.guide: [main, '*others']
  posthoc.load: [model, '*', std=, at=, calls=, guide=, guide_std=, guide_at=, base=, force_base=, then=, device=]
  posthoc.reconstruct: [folder, std=, '*', decay=, half_life=, window=, last=, best=, maximize=, warmup=, at=, kimg=,
    solver=, dtype=, rank=, device=, progress=, '**options']
  posthoc.register_format: [kind]
  posthoc.register_metric: [metric]
  posthoc.solve: [denoise, start, config, noise=]
  posthoc.sweep: [snapshots, score, '*', maximize=, stds=, times=, options=, examples=, confirm=, budget=, groups=,
    prefix=, out=]
  posthoc.sweep_checkpoints: [checkpoints, out, '*', text=, data=, score=, command=, maximize=, base=, soup=, passes=,
    examples=, confirm=, recompute=, context=, metric=, caption=, device=, show=, '**reading']
  posthoc.train: [recipe, overrides=, '*', out=, show=]
  posthoc.distributed.agreed_seed: [seed=]
  posthoc.distributed.average_gradients: [parameters, gain=, bucket_bytes=]
  posthoc.distributed.barrier: []
  posthoc.distributed.gather: [tensor]
  posthoc.distributed.mean: [tensor]
  posthoc.distributed.print0: ['*values', '**options']
  posthoc.distributed.rank: []
  posthoc.distributed.start: [device=, timeout=]
  posthoc.distributed.stop: []
  posthoc.distributed.timed: [label]
  posthoc.distributed.world_size: []
  posthoc.media.image_grid: [images, rows=, '*', padding=, value_range=]
  posthoc.media.save_image: [image, path, '*', value_range=]
  posthoc.media.save_image_grid: [images, path, rows=, '*', max_samples=, gather=, padding=, value_range=]
  posthoc.media.save_video_grid: [clips, path, fps=, rows=, '*', max_samples=, gather=, padding=, value_range=]
  posthoc.Averager.update: [self, samples]
  posthoc.Averager.save: [self, folder, '*', prefix=, dtype=, plain=]
  posthoc.Averager.capture: [self, '*', prefix=, dtype=, plain=]
  posthoc.Averager.applied: [self, std=, '*', decay=, half_life=]
  posthoc.Averager.state_dict: [self]
  posthoc.Averager.load_state_dict: [self, state]
  posthoc.Step.log: [self, name, value]
  posthoc.tasks.base.Task: [setup]
  posthoc.tasks.base.Task.ModelConfig: null
  posthoc.tasks.base.Task.LossConfig: null
  posthoc.tasks.base.Task.SampleConfig: null
  posthoc.tasks.base.Task.phases: [self]
  posthoc.tasks.base.Task.sample: [self, seeds, condition, settings]
  posthoc.tasks.base.Task.main: null
  posthoc.tasks.base.Task.noise: [self, seeds]
  posthoc.tasks.base.Task.takes_guide: null
  posthoc.tasks.base.Task.takes_prompts: null
  posthoc.tasks.base.Task.image_shape: null
  posthoc.tasks.base.Task.source_shape: null
  posthoc.tasks.base.Task.noise_shape: null
  posthoc.tasks.base.Task.segments: [self, seeds, condition, settings, frames]
  posthoc.tasks.base.Task.preview: [self, seeds, settings]
  posthoc.tasks.base.Task.diagnose: [self]
  posthoc.tasks.base.Task.search_space: [self]
  posthoc.tasks.base.Task.calls: [self, settings]
  posthoc.tasks.base.Task.held_out_loss: [self, batch, noise]
  posthoc.tasks.base.Task.after_step: [self, phase, time]
  posthoc.tasks.base.Task.prepare: [self, data]
  posthoc.tasks.base.Task.facts: [self]
  posthoc.Run.open: [path, '*', device=]
  posthoc.Run.sweep: [self, overrides=, '*', out=, ref=, metric=, features=, show=, '**settings']
  posthoc.Run.model: [self, std=, at=, '**choices']
  posthoc.Run.summary: [self]
  posthoc.Run.is_swept: null
  posthoc.Estimate.mean_of: [values]
  posthoc.Metric.measure: [self, samples, reference]
  posthoc.SolverConfig.visited_sigmas: [self]
  posthoc.ema.collection.SnapshotSet: null
  posthoc.ema.collection.SnapshotSet.open: [folder, prefix=, '**options']
  posthoc.ema.compaction.compact: [folder, keep, '*', lengths=, at=, out=, delete=, '**options']
  posthoc.ema.writing.write_average: [snapshots, length, path, '*', at=, replacements=, durable=]
  posthoc.data.config.DataConfig: null
  posthoc.data.cutouts.composite: [picture, background=, '*', seed=]
  posthoc.data.cutouts.gaussian_blob: [height, width, sigma=]
  posthoc.data.cutouts.outline: [picture, color=, width=]
  posthoc.data.cutouts.scale_subject: [picture, factor]
  posthoc.data.encoded.encode_captions: [dataset, encoder, encode, batch=]
  posthoc.data.encoded.encode_images: [dataset, encoder, encode, batch=]
  posthoc.data.sources.open_data: [config, build=]
  posthoc.data.stream.Stream: [data, seed=, workers=, prefetch=]
  posthoc.data.stream.Stream.batches: [self, start, batch, rank=, world=, every=]
  posthoc.data.vae.Vae: [model, black=]
  posthoc.data.vae.Vae.load: [name, device=, black=]
  posthoc.data.vae.Vae.cached: [self, dataset, batch=]
  posthoc.ema.reconstruction.reconstruct_each: [snapshots, lengths=, '*', decay=, half_life=, window=, last=, best=,
    maximize=, warmup=, at=, kimg=, solver=, dtype=, rank=, device=, batch=, progress=, outdir=, outprefix=, format=,
    skip=, '**options']
  posthoc.integrations.lightning.PosthocCallback: [folder, '*', batch_size=, '**options']
  posthoc.integrations.transformers.PosthocCallback: [folder=, '**options']
  posthoc.schema.Section: null
  posthoc.schema.Section.replace: [self, '**changes']
  posthoc.seeding.Noise: [keys]
  posthoc.seeding.Noise.fork: [self, name]
  posthoc.seeding.Noise.uniform: [self, name, '*shape']
  posthoc.seeding.Noise.normal: [self, name, '*shape']
  posthoc.seeding.Noise.gumbel: [self, name, '*shape']
  posthoc.seeding.Noise.integers: [self, name, below, '*shape']
  Model.sample: [self, seeds, '*', label=, prompt=, image=, mask=, strength=, noise=, interpolate=, frames=, batch=,
    '**settings']
  Model.save: [self, folder]
  Model.with_settings: [self, '**changes']
  Model.followed_by: [self, stage]
  Model.calls: null
  Model.fps: null
  Model.blueprint: null
  Model.task: null
  SweepResult.std: null
  SweepResult.at: null
  SweepResult.options: null
  SweepResult.score: null
  SweepResult.weights: null
  SweepResult.record: null
  Reconstruction.profile: null
  Reconstruction.predicted_error: null
  Reconstruction.weights: null
  Reconstruction.path: null
  PendingSnapshots.write: [self, folder]
