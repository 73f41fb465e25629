"""The report's labels in plain words."""

import re
from collections.abc import Mapping
from typing import Any

_TERMS = {
    "std": "The length of the moving average (EMA) of the weights, as a share of the run so far. At 0.05 it "
    "is like the mean of the last tenth of training; at 0.2, of the last half.",
    "at": "The stopping point: how far training had come.",
    "plain": "The weights as training left them, with no averaging.",
    "tracked": "A moving average that was kept during training, with the run's own sampler. It is what you "
    "would use without a search.",
    "at the winner's cost": "The better tracked average, given as many steps as the winner's calls pay for.",
    "base": "The model that the fine-tune started from.",
    "teacher": "The model that this one was distilled from. It is there for comparison, and cannot win.",
    "calls": "How many times a network runs to make one sample. Time and cost follow it.",
    "solver": "How the sampler steps from noise to picture. heun takes two calls a step, the others one.",
    "steps": "The sampler's steps.",
    "sigma_max": "The noise level that sampling starts from.",
    "sigma_min": "The last noise level. From there the sampler jumps to the finished picture.",
    "rho": "The spacing of the steps. A higher value spends more of them at low noise.",
    "guidance": "How far each step is pushed away from a weaker prediction: the guide's or, without one, "
    "the model's own without its class or prompt. 1 is off. A guided step costs two calls.",
    "guidance_interval": "The noise levels between which guidance is on.",
    "guide": "The weaker model for guidance: the same run, earlier in training (autoguidance).",
    "temperature": "How much chance there is in the choice of tokens.",
    "style_guidance": "How far each step is pushed from the base model toward the style.",
    "per group": "Some groups of layers have a length of their own.",
    "tie": "The difference from the winner lies within its 95% interval. Of tied settings the cheaper wins.",
    "too poor": "Beyond the limit that a winner must keep to, by more than the noise.",
}


def glossary_of(record: Mapping[str, Any]) -> dict[str, str]:
    """The metric, the further columns, and the terms that the finalists' table uses."""
    rows, metric = record["final"], record["metric"]
    words = [text for row in rows for text in (row["label"], *row["roles"])]
    for column, word in (("calls", "calls"), ("tie", "tie"), ("failed", "too poor")):
        words += [word for row in rows if row[column]]
    entries = {metric["title"]: metric["meaning"]} if metric.get("meaning") else {}
    for name, about in record.get("figures", {}).items():
        real = f" Real images: {about['of_real']:.0%}." if about.get("of_real") is not None else ""
        limit = f" The limit for a winner: {about['limit']:.0%}." if about.get("limit") is not None else ""
        judge = "" if about["is_share"] else f" It is {about['title'].partition(': ')[2]}."
        entries[name.replace("_", " ")] = about["meaning"] + real + limit + judge
    used = " | ".join(words)
    terms = record.get("terms", _TERMS) | record.get("meanings", {})
    return entries | {
        term: text for term, text in terms.items() if re.search(rf"\b{re.escape(term)}\b", used)
    }
