"""The report's labels in plain words."""

import re

from posthoc.report.record import Record

_COMMON_TERMS = {
    "base": "The model that the fine-tune started from.",
    "tie": "The difference from the winner lies within its 95% interval. Of tied settings the cheaper wins.",
    "too poor": "Beyond the limit that a winner must keep to, by more than the noise.",
}
_TERMS_OF_SAMPLERS = {
    "std": "The length of the moving average (EMA) of the weights, as a share of the run so far. At 0.05 it "
    "is like the mean of the last tenth of training; at 0.2, of the last half.",
    "at": "The stopping point: how far training had come.",
    "plain": "The weights as training left them, with no averaging.",
    "tracked": "A moving average that was kept during training, with the run's own sampler. It is what you "
    "would use without a search.",
    "at the winner's cost": "The better tracked average, given as many steps as the winner's calls pay for.",
    "teacher": "The model that this one was distilled from. It is there for comparison, and cannot win.",
    "calls": "How many times a network runs to make one sample. Time and cost follow it.",
    "solver": "How the sampler steps from noise to picture. heun takes two calls a step, the others one.",
    "steps": "The sampler's steps.",
    "sigma_max": "The noise level that sampling starts from.",
    "sigma_min": "The last noise level. From there the sampler jumps to the finished picture.",
    "inner_guidance": "How strongly the network steers away from its own first level's guess. 1 is off.",
    "rho": "The spacing of the steps. A higher value spends more of them at low noise.",
    "guidance": "How far each step is pushed away from a weaker prediction: the guide's or, without one, "
    "the model's own without its class or prompt. 1 is off. A guided step costs two calls.",
    "guidance_interval": "The noise levels between which guidance is on.",
    "guide": "The weaker model for guidance: the same run, earlier in training (autoguidance).",
    "fitted": "A sampler whose steps were fitted to the best expensive setting, so that it draws nearly the "
    "same pictures in fewer calls. The numbers are its noise levels. A guided step costs two calls.",
    "contrast": "A factor on the finished picture, which makes a nearly black or white background pure.",
    "temperature": "How much chance there is in the choice of tokens.",
    "style_guidance": "How far each step is pushed from the base model toward the style.",
    "per group": "Some groups of layers have a length of their own.",
}


def glossary_of(record: Record) -> dict[str, str]:
    """The metric, the further columns, and the terms that the finalists' table uses."""
    rows, metric = record.final, record.metric
    words = [row.label for row in rows] + [role.title for row in rows for role in row.roles]
    for row in rows:
        marks = {"calls": row.calls, "tie": row.tie, "too poor": row.failed}
        words += [word for word, is_shown in marks.items() if is_shown]
    entries = {metric.title: metric.meaning} if metric.meaning else {}
    for name, about in record.figures.items():
        style = ".0%" if about.is_share else ".3g"
        real = "" if about.of_real is None else f" Real images: {about.of_real:{style}}."
        limit = "" if about.limit is None else f" The limit for a winner: {about.limit:{style}}."
        judge = about.title.partition(": ")[2]
        entries[name.replace("_", " ")] = about.meaning + real + limit + (judge and f" It is {judge}.")
    used = " | ".join(words)
    terms = _COMMON_TERMS | ({} if record.checkpoints else _TERMS_OF_SAMPLERS) | record.terms
    return entries | {
        term: text for term, text in terms.items() if re.search(rf"\b{re.escape(term)}\b", used)
    }
