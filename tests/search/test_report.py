import base64
import io
import json
import re
from html.parser import HTMLParser

import torch
from PIL import Image

from posthoc.search.report import write_report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.images = set(), "", {}
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            source = re.fullmatch(r"data:image/[\w+]+;base64,(.*)", dict(attributes)["src"])
            self.images[dict(attributes)["alt"]] = base64.b64decode(source[1])

    def handle_data(self, data):
        self.text += data


def test_the_report_is_whole_self_contained_and_keeps_names_as_text(cli, run):
    run = run.rename(run.with_name("<script>[red]$x"))
    assert "<script>[red]$x" in cli("sweep", run, "sweep.budget=500").ok().out
    page, record = Page(run / "report.html"), json.loads((run / "sweep.json").read_text())
    assert not page.tags & {"script", "link", "iframe"}
    assert "<script>[red]$x" in record["command"] and record["command"] in page.text
    plots = {
        "Score against EMA length",
        "Length by guidance",
        "Predicted reconstruction error",
        "Training loss",
    }
    assert plots <= page.images.keys()
    assert b"plain weights" in page.images["Score against EMA length"]
    strips = [name for name in page.images if name.startswith("Samples")]
    assert len(strips) == 2 + 4 and "plain" in strips[0] and "winner" in strips[1]


def test_clips_play_and_large_samples_shrink(cli, run, tmp_path, no_plots):
    record = json.loads(cli("sweep", run, "--budget", 40, "--json").ok().out)
    pictures = {"clip": torch.rand(2, 1, 5, 8, 8), "photo": torch.rand(1, 3, 512, 300)}
    write_report(
        tmp_path / "page.html", "run", record, {"": {k: (255 * v).byte() for k, v in pictures.items()}}
    )
    clip, photo = (Image.open(io.BytesIO(data)) for data in Page(tmp_path / "page.html").images.values())
    assert (clip.n_frames, photo.size) == (5, (150, 256))
