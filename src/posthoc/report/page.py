"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
import tempfile
from pathlib import Path

import jinja2
import torch.nn.functional as F
from torch import Tensor

from posthoc import media
from posthoc.errors import printable
from posthoc.media.images import to_pil
from posthoc.media.video import preview_rate
from posthoc.report.glossary import glossary_of
from posthoc.report.plots import draw_plots
from posthoc.report.record import Record
from posthoc.report.sections import Gallery, Sections
from posthoc.report.tables import checkpoint_table, final_table, headline, round_table, with_margin

_LARGEST_EDGE, _SMALLEST_SHOWN = 256, 72


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _picture(sample: Tensor, fps: float | None) -> str:
    """An image (C, H, W), or a clip (C, T, H, W) that plays."""
    shrink = -(-max(sample.shape[-2:]) // _LARGEST_EDGE)
    if shrink > 1:
        smaller = F.avg_pool2d(sample.flatten(0, -3).float(), shrink, ceil_mode=True)
        sample = smaller.round().byte().unflatten(0, sample.shape[:-2])
    if sample.ndim == 3:
        file = io.BytesIO()
        to_pil(sample).save(file, "png")
        return _data_url("png", file.getvalue())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clip.gif"
        media.save_video_grid(sample[None], path, preview_rate(fps), padding=0)
        return _data_url("gif", path.read_bytes())


def render_report(name: str, record: Record, sections: Sections) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("posthoc.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    gallery = sections.gallery or Gallery()
    edges = [row.shape[-1] for rows in gallery.sections.values() for row in rows.values()]
    checkpoints = (
        {"The checkpoints and their weights": checkpoint_table(record)} if record.checkpoints else {}
    )
    return templates.get_template("page.html").render(
        name=name,
        record=record,
        with_margin=with_margin,
        headline=headline(record),
        tables={**sections.tables, **checkpoints},
        parts=sections.html,
        final=final_table(record, labels=False),
        rounds=[(rows[0].samples, round_table(record, rows)) for rows in record.rounds],
        plots=[(plot, _data_url("svg+xml", plot.svg)) for plot in draw_plots(record, sections)],
        sections={
            title: {
                caption: [_picture(one, gallery.fps) for one in samples] for caption, samples in rows.items()
            }
            for title, rows in gallery.sections.items()
            if rows
        },
        captions=gallery.captions,
        edge=min(max([_SMALLEST_SHOWN, *edges]), _LARGEST_EDGE),
        coarse=min(edges, default=0) < _SMALLEST_SHOWN,
        glossary=glossary_of(record),
    )
