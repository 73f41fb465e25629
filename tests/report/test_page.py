import base64
import io
import json
import re
from html.parser import HTMLParser

import torch
from PIL import Image

from posthoc.report.glossary import glossary_of
from posthoc.report.page import render_report
from posthoc.report.record import Record
from posthoc.report.sections import Gallery, Sections


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.images = set(), "", {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            source = re.fullmatch(r"data:image/[\w+]+;base64,(.*)", dict(attributes)["src"])
            self.images[dict(attributes)["alt"]] = base64.b64decode(source[1])

    def handle_data(self, data):
        self.text += data


def test_the_report_is_whole_self_contained_and_keeps_names_as_text(cli, run):
    run = run.rename(run.with_name("<script>[red]$x"))
    assert "<script>[red]$x" in cli("sweep", run, "--calls", 4, "sweep.final_images=100").ok().out
    page, record = Page((run / "report.html").read_text()), json.loads((run / "sweep.json").read_text())
    assert not page.tags & {"script", "link", "iframe"}
    assert "<script>[red]$x" in record["command"] and record["command"] in page.text
    assert {"Quality against calls", "Training loss"} <= page.images.keys()
    assert "Score against EMA length" not in page.images  # The first round's samples are too few for a curve.
    assert sum(name.startswith(("real images", "winner", "plain")) for name in page.images) == 3 * 3
    assert all(text in page.text for text in ("1,747 images of 8x8 in 10 classes", "1.54k samples"))
    explained = glossary_of(Record.read(run / "sweep.json"))
    assert {
        "std",
        "calls",
        "agreement",
        *record["winner"]["settings"].keys() - {"guidance"},
    } <= explained.keys() | {name for name, value in record["winner"]["settings"].items() if value is None}


def test_clips_play_large_samples_shrink_and_captions_stay_text(cli, run, no_plots):
    record = json.loads(cli("sweep", run, "--budget", 40, "--json").ok().out)
    pictures = {"clip": torch.rand(1, 1, 5, 8, 8), "photo": torch.rand(1, 3, 512, 300)}
    gallery = Gallery({"": {k: (255 * v).byte() for k, v in pictures.items()}}, ["<script>a cat"])
    page = Page(render_report("run", Record.model_validate(record), Sections(gallery)))
    clip, photo = (Image.open(io.BytesIO(data)) for data in page.images.values())
    assert (clip.n_frames, photo.size) == (5, (150, 256))
    assert "<script>a cat" in page.text and "script" not in page.tags
