"""`report.html`: one file that needs no network and runs no script."""

import base64
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch.nn.functional as F
from torch import Tensor

from posthoc import media
from posthoc.media.video import PREVIEW_FPS
from posthoc.search.plots import draw_plots
from posthoc.search.summary import final_table, round_table
from posthoc.storage.atomic import write_text

_LARGEST_EDGE = 256


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _strip(samples: Tensor) -> dict[str, Any]:
    """Samples side by side; clips play."""
    if (shrink := -(-max(samples.shape[-2:]) // _LARGEST_EDGE)) > 1:
        smaller = F.avg_pool2d(samples.flatten(0, -3).float(), shrink, ceil_mode=True)
        samples = smaller.round().byte().unflatten(0, samples.shape[:-2])
    kind, rows = "gif" if samples.ndim == 5 else "png", -(-len(samples) // 12)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"strip.{kind}"
        if kind == "gif":
            media.save_video_grid(samples, path, PREVIEW_FPS, rows, padding=1)
        else:
            media.save_image_grid(samples, path, rows, padding=1)
        edge = samples.shape[-1]
        return {
            "url": _data_url(kind, path.read_bytes()),
            "width": len(samples) // rows * max(edge, 72),
            "coarse": edge < 72,
        }


def write_report(
    path: Path,
    name: str,
    record: Mapping[str, Any],
    pictures: Mapping[str, Mapping[str, Tensor]] | None = None,
    metrics: Sequence[Mapping[str, Any]] = (),
) -> None:
    """`pictures` are same-seed samples by section and caption; `metrics` the rows of `metrics.jsonl`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("posthoc.search", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template("report.html").render(
        name=name,
        record=record,
        final=final_table(record),
        rounds=[(rows[0]["samples"], round_table(record, rows)) for rows in record["rounds"]],
        plots=[(plot, _data_url("svg+xml", plot.svg)) for plot in draw_plots(record, metrics)],
        pictures={
            title: {caption: _strip(samples) for caption, samples in strips.items()}
            for title, strips in (pictures or {}).items()
            if strips
        },
    )
    write_text(path, page)
