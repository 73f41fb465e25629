"""`posthoc.pick`: a page on loopback that shows a sweep's finalists in blind pairs.

Only that page can make a choice. Its address holds a secret, which other users of the machine and other sites
do not know. Requests must also name this host, and choices must come from this origin.
"""

import json
import os
import secrets
import threading
import webbrowser
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, get_args

from posthoc import progress
from posthoc.errors import PosthocError
from posthoc.search.driver import locked
from posthoc.search.loras.contest import Choice, Contest
from posthoc.search.loras.finalists import render
from posthoc.search.loras.picking import SWEEPS_OWN, Result
from posthoc.training.folder import RunFolder

_HOSTS = ("127.0.0.1", "localhost")
_SECONDS_TO_SEND = 10


def pick(
    folder: str | os.PathLike[str], *, port: int = 0, browser: bool = True, undo: bool = False
) -> dict[str, Any]:
    """Choose among the finalists of a sweep by pictures, by eye. Returns `sweep.json` as it is afterwards.

    It serves a page on this machine until the page is told to end. `undo` serves none, and makes the sweep's
    own choice the winner again.
    """
    folder = Path(folder)
    if not RunFolder(folder).sweep.is_file():
        raise PosthocError(f"{folder} holds no sweep.json. Give the --out of a sweep of LoRAs.")
    with locked(folder):
        result = Result(folder)
        if undo:
            return result.crown(SWEEPS_OWN, None).dump()
        with PickServer(result, port) as server:
            with progress.shown():
                progress.message(
                    f"Open {server.url}\nCtrl-C ends it. Nothing changes before the last choice."
                )
            if browser:  # A browser in the terminal would not return until it is closed.
                threading.Thread(target=webbrowser.open, args=(server.url,), daemon=True).start()
            try:
                server.serve_forever()
            finally:
                server.turn.acquire()  # Let a rewrite finish, and no other begin.
        return server.record.dump()


class PickServer(ThreadingHTTPServer):
    allow_reuse_address = os.name != "nt"  # There it would let another program take the port over.

    def __init__(self, result: Result, port: int = 0) -> None:
        if len(result.entrants) < 2:
            raise PosthocError(f"{result.folder} has only one finalist, so there is nothing to choose.")
        try:
            super().__init__((_HOSTS[0], port), _Handler)
        except OSError as error:
            raise PosthocError(f"cannot listen on port {port}: {error.strerror}. Try another.") from error
        self.result, self.record, self.secret = result, result.record, secrets.token_urlsafe(24)
        self.contest = Contest(result.entrants, len(result.drawn.seeds), secrets.randbits(64))
        self.turn, self.version = threading.Lock(), 0
        """The version counts the changes, so that a double click or a stale tab changes nothing."""

    @property
    def url(self) -> str:
        return f"http://{_HOSTS[0]}:{self.server_port}/{self.secret}/"

    def state(self) -> dict[str, Any]:
        """What the page shows. Until the end it names no candidate."""
        contest = self.contest
        state: dict[str, Any] = {"version": self.version, "made": len(contest.choices), "of": contest.length}
        if not contest.is_settled:
            return state | {"prompt": self.result.drawn.prompts[contest.pair.place]}
        best = self.result.folder / self.record.best
        return state | {"winner": self.record.winner.label, "note": self._note(), "best": str(best)}

    def picture(self, name: str) -> Path | None:
        finalists, contest = self.result.finalists, self.contest
        paths = {f"yours/{index}": finalists.original(index) for index in self.result.drawn.yours}
        if contest.is_settled:
            winner, places = next(iter(contest.final())), range(min(contest.pictures, 4))
            paths |= {f"{self.version}/{place}": finalists.picture(winner, place) for place in places}
        else:
            left, right, place = contest.pair
            paths[f"{self.version}/left"] = finalists.picture(left, place)
            paths[f"{self.version}/right"] = finalists.picture(right, place)
        return paths.get(name)

    def choose(self, choice: Choice) -> None:
        self.contest.choose(choice)
        if self.contest.is_settled:
            try:
                self.record = self.result.crown(next(iter(self.contest.final())), self._note())
            except PosthocError:
                self.contest.choices.pop()
                raise

    def undo(self) -> None:
        if self.contest.is_settled:
            self.record = self.result.restore()
        del self.contest.choices[-1:]

    def _note(self) -> str:
        (winner, points), (rival, their_points) = self.contest.final().items()
        labels = {number: row.label for number, (row, _) in self.result.rows.items()}
        measured = "it too" if winner == SWEEPS_OWN else labels[SWEEPS_OWN]
        return (
            f"Picked by eye: {labels[winner]}, by {points:g} to {their_points:g} against {labels[rival]}. "
            f"The measures chose {measured}."
        )


class _Handler(BaseHTTPRequestHandler):
    server: PickServer
    timeout = _SECONDS_TO_SEND

    def log_message(self, format: str, *args: Any) -> None:
        """Says nothing: each line would hold the secret."""

    def _asked_for(self) -> str | None:
        """What follows the secret; None for a request that does not know it, or names another host."""
        secret, slash, rest = self.path.removeprefix("/").partition("/")
        knows_secret = secrets.compare_digest(secret.encode(), self.server.secret.encode())
        # A tunnel may end on another port.
        is_loopback = self.headers.get("Host", "").partition(":")[0] in _HOSTS
        return rest if knows_secret and slash and is_loopback else None

    def _send(self, status: HTTPStatus, body: bytes = b"", kind: str = "text/plain", nonce: str = "") -> None:
        own = f"'nonce-{nonce}'" if nonce else "'none'"
        policy = f"default-src 'none'; img-src 'self' data:; connect-src 'self'; script-src {own}"
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", f"{policy}; style-src {own}; frame-ancestors 'none'")
        self.send_header("Referrer-Policy", "same-origin")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def _send_state(self, status: HTTPStatus = HTTPStatus.OK, **more: Any) -> None:
        self._send(status, json.dumps(self.server.state() | more).encode(), "application/json")

    def do_GET(self) -> None:
        asked = self._asked_for()
        if asked is None:
            return self._send(HTTPStatus.FORBIDDEN, b"Open the address that `posthoc pick` printed.")
        with self.server.turn:
            if asked == "state":
                return self._send_state()
            picture = self.server.picture(asked.removeprefix("pictures/"))
        if picture:
            return self._send(HTTPStatus.OK, picture.read_bytes(), "image/png")
        if asked:
            return self._send(HTTPStatus.NOT_FOUND)
        nonce = secrets.token_urlsafe()
        page = render("pick.html", drawn=self.server.result.drawn, nonce=nonce)
        return self._send(HTTPStatus.OK, page.encode(), "text/html; charset=utf-8", nonce)

    def do_POST(self) -> None:
        asked, server = self._asked_for(), self.server
        if asked is None or self.headers.get("Origin") != f"http://{self.headers.get('Host')}":
            return self._send(HTTPStatus.FORBIDDEN, b"Only the page itself can make a choice.")
        version, _, action = asked.partition("/")
        with server.turn:
            actions: dict[str, Callable[[], None]] = {"undo": server.undo}
            if server.contest.is_settled:
                actions["end"] = threading.Thread(target=server.shutdown).start
            elif action in get_args(Choice):
                actions[action] = lambda: server.choose(action)  # type: ignore[arg-type]
            if version != str(server.version) or action not in actions:
                return self._send_state(HTTPStatus.CONFLICT)
            try:
                actions[action]()
            except PosthocError as error:
                return self._send_state(HTTPStatus.INTERNAL_SERVER_ERROR, error=str(error))
            server.version += 1
            return self._send_state(has_ended=action == "end")
