"""Serves the page, and makes a chunk whenever the page asks for one.

The page sends `{"prompt", "keys", "restart"}`. It gets `{"frames", "seconds"}` and then their
picture, or else `{"error"}`.
"""

import json
import secrets
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from threading import Lock
from urllib.parse import parse_qs, urlsplit

from pydantic import BaseModel, ValidationError
from websockets import ConnectionClosed, Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from fvtrain import RunError, UsageError
from fvtrain_plugins.playing.game import Game, as_jpeg
from fvtrain_plugins.playing.options import PlayOptions

ADDRESS = "127.0.0.1"
HOSTS = (ADDRESS, "localhost")  # any other name is a foreign site's, pointed at this machine
PAGE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; connect-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}


class Wish(BaseModel):
    prompt: str
    keys: list[str] = []
    restart: bool = False


def play(options: PlayOptions) -> None:
    """Serve until Ctrl-C."""
    site = Site(Game(options))
    with site.listening(options.port) as server:
        site.game.load()
        print(f"play at {site.url}\nCtrl-C ends it", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()


class Site:
    def __init__(self, game: Game) -> None:
        self.game, self.url = game, ""
        self._token = secrets.token_urlsafe(16)  # other users of a cluster's node reach loopback
        self._lock = Lock()
        self._player: ServerConnection | None = None

    def listening(self, port: int) -> Server:
        try:
            server = serve(self._talk, ADDRESS, port, process_request=self._admit, compression=None)
        except OSError as error:
            raise UsageError(f"cannot listen on port {port}: {error.strerror}") from None
        self.url = f"http://{ADDRESS}:{server.socket.getsockname()[1]}/?token={self._token}"
        return server

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return the page or a refusal, or None to open the socket."""
        host, url = ",".join(request.headers.get_all("Host")), urlsplit(request.path)
        is_foreign = any(origin != f"http://{host}" for origin in request.headers.get_all("Origin"))
        if is_foreign or host.partition(":")[0] not in HOSTS:
            return connection.respond(HTTPStatus.FORBIDDEN, "Other origins are refused.\n")
        token = parse_qs(url.query).get("token", [""])[0]
        if not secrets.compare_digest(token.encode(), self._token.encode()):
            advice = "Open the whole address that `fvtrain play` has printed.\n"
            return connection.respond(HTTPStatus.FORBIDDEN, advice)
        if url.path == "/chunks":
            return None
        page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        response = connection.respond(HTTPStatus.OK, page)
        del response.headers["Content-Type"]
        response.headers.update(PAGE_HEADERS)
        return response

    def _talk(self, connection: ServerConnection) -> None:
        """The newest page takes over, as a second video would need a second cache."""
        with self._lock:
            earlier, self._player = self._player, connection
            self.game.stop()
        if earlier:
            earlier.close(reason="Another page has taken over.")
        with suppress(ConnectionClosed):
            connection.send(json.dumps(self.game.description()))
            for message in connection:
                with self._lock:
                    replies = self._answer(message) if self._player is connection else []
                for reply in replies:
                    connection.send(reply)

    def _answer(self, message: str | bytes) -> list[str | bytes]:
        started = time.perf_counter()
        try:
            wish = Wish.model_validate_json(message)
            if wish.restart:
                self.game.stop()
            frames = self.game.next_chunk(wish.prompt, wish.keys)
        except ValidationError:
            return [json.dumps({"error": "a request is JSON with prompt, keys and restart"})]
        except (UsageError, RunError) as error:
            return [json.dumps({"error": str(error)})]
        picture = as_jpeg(frames)
        facts = {"frames": len(frames), "seconds": time.perf_counter() - started}
        return [json.dumps(facts), picture]
