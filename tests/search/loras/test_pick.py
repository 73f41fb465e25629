"""Choosing by eye: the contest, the server on loopback, and the page in a real browser."""

import http.client
import json
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from lora_runs import swept
from PIL import Image

from posthoc.report.record import Record
from posthoc.search.loras.contest import Contest
from posthoc.search.loras.pick_page import PickServer
from posthoc.search.loras.picking import Result

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def out(runs, tmp_path):
    """A sweep's result. Each finalist's pictures are marked, since two may draw alike."""
    out = shutil.copytree(swept(runs), tmp_path / "out")
    for path in out.glob("finalists/[0-9]/*.png"):
        marked = Image.open(path).copy()
        marked.putpixel((0, 0), (int(path.parent.name),) * 3)
        marked.save(path)
    return out


def model(out, number=None):
    return ((out / "finalists" / str(number) if number else out) / "best.safetensors").read_bytes()


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_about_a_dozen_choices_find_anyones_favourite(count):
    for favourite in range(1, count + 1):
        contest = Contest(list(range(1, count + 1)), 16, seed=favourite)
        while not contest.is_settled:
            left, right, _ = contest.pair
            contest.choose("left" if abs(left - favourite) < abs(right - favourite) else "right")
        assert next(iter(contest.final())) == favourite and 12 <= len(contest.choices) <= 14
        assert len({pair.place for pair, _ in contest.choices}) == len(contest.choices)


@pytest.mark.parametrize("habit", ["left", "right", "tie"])
def test_choices_that_say_nothing_leave_the_sweeps_winner(habit):
    contest = Contest([1, 2], 16, seed=0)
    while not contest.is_settled:
        contest.choose(habit)
    assert list(contest.final().items()) == [(1, 6), (2, 6)]


@contextmanager
def serving(out):
    with PickServer(Result(out)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def ask(url, method, path, **headers):
    """As the page would, but for the `headers`."""
    parts = urlsplit(url)
    headers = {"Origin": f"http://{parts.netloc}"} | headers
    connection = http.client.HTTPConnection(parts.netloc)
    path = path if path.startswith("/") else parts.path + path
    connection.request(method, path, headers={name: value for name, value in headers.items() if value})
    with connection.getresponse() as response:
        return response.status, response.read()


def side_of(out, number, left):
    """Where that finalist is, told from the left picture's bytes as an eye would tell it."""
    own = {path.read_bytes() for path in (out / "finalists" / str(number)).glob("*.png")}
    return "left" if left in own else "right"


def test_only_the_page_can_choose(out):
    with serving(out) as server:
        url = server.url
        assert server.server_address[0] == "127.0.0.1"
        for path, headers in [
            ("/0/left", {}),
            ("/wrong/0/left", {}),
            ("0/left", {"Origin": None}),
            ("0/left", {"Origin": "null"}),
            ("0/left", {"Origin": "http://127.0.0.1:1"}),
            ("0/left", {"Host": "rebound.invalid", "Origin": "http://rebound.invalid"}),
        ]:
            assert ask(url, "POST", path, **headers)[0] == 403
        assert ask(url, "GET", "/")[0] == ask(url, "GET", "state", Host="rebound.invalid")[0] == 403
        for path in ("0/tie", "pictures/../../sweep.json", "pictures/yours/../1/000.png", "pictures/1/left"):
            assert ask(url, "GET", path)[0] == 404
        assert not server.contest.choices
        # A second tab, or a double click, speaks of a pair that is gone.
        assert [ask(url, "POST", path)[0] for path in ("0/left", "0/left", "1/end", "1/up")] == [
            200,
            409,
            409,
            409,
        ]
        assert len(server.contest.choices) == 1
        shown = b"".join(ask(url, "GET", path)[1] for path in ("", "state"))
        assert not any(row.label.encode() in shown for row in server.record.final)


def test_a_pick_rewrites_the_winner_and_can_be_undone(cli, out):
    before = json.loads((out / "sweep.json").read_text())
    with serving(out) as server:
        assert len(server.contest.entrants) >= 2 and model(out, 2) != model(out)
        assert not any("copies" in server.result.rows[number][0].failed for number in server.contest.entrants)

        def choose():
            left = ask(server.url, "GET", f"pictures/{server.version}/left")[1]
            assert ask(server.url, "POST", f"{server.version}/{side_of(out, 2, left)}")[0] == 200

        while not server.contest.is_settled:
            assert model(out) == model(out, 1)
            choose()
        record = Record.read(out / "sweep.json")
        assert model(out) == model(out, 2) and record.winner.details["finalist"]["number"] == 2
        assert record.gain.value == pytest.approx(record.winner.score - row_score(record, record.gain.label))
        assert "Picked by eye" in (out / "report.html").read_text()
        ask(server.url, "POST", f"{server.version}/undo")
        assert model(out) == model(out, 1) and "Picked by eye" not in (out / "report.html").read_text()
        choose()
    assert model(out) == model(out, 2)
    cli("pick", out, "--undo").ok()
    after = json.loads((out / "sweep.json").read_text())
    assert model(out) == model(out, 1)
    assert all(after[key] == before[key] for key in ("notes", "delivered", "checkpoints"))


def row_score(record, label):
    return next(row.score for row in record.final if row.label == label)


def test_a_folder_without_finalists_is_refused(cli, out, tmp_path):
    cli("pick", tmp_path / "nowhere").refused("holds no sweep.json")
    (out / "finalists/2/000.png").unlink()
    cli("pick", out, "--no-browser").refused("000.png is missing")
    record = json.loads((out / "sweep.json").read_text())
    del record["pictures"]
    (out / "sweep.json").write_text(json.dumps(record))
    cli("pick", out, "--no-browser").refused("not from a sweep by pictures")


@contextmanager
def chromium(width, height):
    from selenium import webdriver

    if not (browser := shutil.which("chromium")) or not (driver := shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--no-proxy-server"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < height}
        page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        yield page


FITS = """
const inside = (box) => box.width && box.left >= 0 && box.right <= innerWidth && box.bottom <= innerHeight;
return document.documentElement.scrollWidth <= arguments[0]
  && arguments[1].every((id) => inside(document.getElementById(id).getBoundingClientRect()));
"""


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height", "by"), [(1280, 720, "key"), (360, 640, "mouse")])
def test_the_page_works_in_a_browser(out, width, height, by):
    from selenium.webdriver import Keys
    from selenium.webdriver.support.wait import WebDriverWait

    command = [sys.executable, "-m", "posthoc", "pick", str(out), "--no-browser"]
    keys = {"left": Keys.LEFT, "right": Keys.RIGHT, "tie": Keys.DOWN, "undo": "u"}
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        chromium(width, height) as page,
    ):

        def wait_for(text):
            WebDriverWait(page, 60, 0.02).until(lambda _: text in page.find_element("tag name", "main").text)

        def act(action, then):
            if by == "key" and action in keys:
                page.find_element("tag name", "body").send_keys(keys[action])
            else:
                page.find_element("id", action).click()
            wait_for(then)

        try:
            url = next(line.split()[1] for line in process.stderr if line.startswith("Open "))
            page.get(url)
            wait_for("1 of 12")
            assert page.execute_script(FITS, width, ["left", "right", "tie", "undo"])
            act("tie", "2 of 12")
            act("undo", "1 of 12")
            for number in range(1, 13):
                source = page.find_element("css selector", "#left img").get_attribute("src")
                side = side_of(out, 2, ask(url, "GET", urlsplit(source).path)[1])
                act(side, f"{number + 1} of 12" if number < 12 else "The winner")
            assert model(out) == model(out, 2) and page.execute_script(FITS, width, ["end", "undo"])
            act("undo", "12 of 12")
            assert model(out) == model(out, 1)
            page.refresh()
            wait_for("12 of 12")
            act("tie", "The winner")
            act("end", "You can close")
            assert process.wait(60) == 0 and model(out) == model(out, 2)
            page.get((out / "report.html").as_uri())
            assert page.execute_script(FITS, width, []) and not page.get_log("browser")
        finally:
            process.send_signal(signal.SIGINT)
