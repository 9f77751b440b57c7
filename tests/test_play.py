"""`fvtrain play`: its server, and its page in a real browser."""

import http.client
import io
import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from threading import Thread
from urllib.parse import urlsplit

import numpy as np
import PIL.Image
import pytest
import torch
from playwright.sync_api import expect
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import fvtrain
from browser import page as page
from fvtrain_plugins.nano import steer, swerve, swerve_judge
from fvtrain_plugins.playing.game import Game, as_jpeg
from fvtrain_plugins.playing.options import PlayOptions
from fvtrain_plugins.playing.server import Site
from helpers import flags
from shallow import one_block
from steered import steered_nano

pytestmark = pytest.mark.slow
# Keeps each frame that the page draws, and each request that it sends.
RECORDER = """
window.drawn = [];
window.sent = [];
const { drawImage } = CanvasRenderingContext2D.prototype, { send } = WebSocket.prototype;
CanvasRenderingContext2D.prototype.drawImage = function (...given) {
  drawImage.apply(this, given);
  drawn.push([...this.getImageData(0, 0, 16, 16).data]);
};
WebSocket.prototype.send = function (text) { sent.push(JSON.parse(text)); send.call(this, text); };
addEventListener("keydown", () => window.drawnBeforeKey = drawn.length);
"""


@contextmanager
def serving(source="world_model", **options):
    site = Site(Game(PlayOptions(source=source, **{"schedule": "FFFF"} | options)))
    with site.listening(0) as server:
        site.game.load()
        (thread := Thread(target=server.serve_forever)).start()
        yield site.url
    thread.join()


@pytest.fixture(scope="module")
def url():
    with serving(fps=12) as address:
        yield address


def chunks(url, **options):
    return connect(url.replace("http", "ws").replace("/?", "/chunks?"), proxy=None, **options)


def ask(connection, **wish):
    connection.send(json.dumps(wish))
    if "error" in (facts := json.loads(connection.recv(60))):
        return facts["error"]
    picture = connection.recv(60)
    assert PIL.Image.open(io.BytesIO(picture)).size == (16, 16 * facts["frames"]) == (16, 32)
    return picture


def as_video(levels):
    return torch.tensor(levels)[..., :3].permute(0, 3, 1, 2) / 127.5 - 1


def moves_in(video):
    centres = swerve_judge.templates().fit(video.transpose(0, 1)[None], steer.SCENES[:1]).centres
    return (swerve.shortest(centres[0].diff(dim=0)) / swerve.SPEED).round().int().tolist()


def test_a_key_turns_the_shape_within_two_chunks(url, page):
    errors = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.add_init_script(RECORDER)
    page.goto(url)

    def wait_for(frames):
        for _ in range(3000):  # the page's policy forbids `wait_for_function`
            if page.evaluate("drawn.length") >= frames:
                return
            assert not errors and not page.locator("#error").text_content()
            page.wait_for_timeout(20)
        pytest.fail("the video has stopped")

    wait_for(4)
    presses = []
    for key, move in (("ArrowRight", [0, 1]), ("ArrowUp", [-1, 0]), ("ArrowLeft", [0, -1])):
        page.keyboard.down(key)
        presses.append((page.evaluate("drawnBeforeKey"), move))
        wait_for(presses[-1][0] + 10)
        page.keyboard.up(key)
    moves = moves_in(as_video(np.array(page.evaluate("drawn"), np.uint8).reshape(-1, 16, 16, 4)))
    for drawn, move in presses:
        # `moves[n]` leads into frame n + 1. At most two chunks of two frames come unturned.
        assert moves[drawn - 2] != move
        assert moves[drawn + 3 : drawn + 8] == [move] * 5
    assert float(page.locator("#fps").text_content()) > 0
    assert float(page.locator("#latency").text_content()) > 0
    expect(page.locator("#model")).to_have_text("FFFF, with the model's own decoder")

    prompt = "a blue ring <img src=x onerror=alert(1)>"
    page.locator("#prompt").fill(prompt)
    page.keyboard.press("ArrowLeft")  # it moves the cursor, and not the shape
    page.get_by_text("New video").click()
    wait_for(page.evaluate("drawn.length") + 8)
    assert page.evaluate("sent.find(wish => wish.restart)") == {
        "prompt": prompt,
        "keys": [],
        "restart": True,
    }
    assert np.reshape(page.evaluate("drawn.at(-1)"), (-1, 4)).sum(0)[:3].argmax() == 2
    assert not errors


def test_the_frames_are_those_of_a_stream_with_the_same_keys_and_prompts():
    overrides, recipe = steered_nano(depth=1), one_block("self_forcing_dmd")
    stream = fvtrain.load(recipe, overrides=overrides).stream("a red disc", seed=5, schedule="F")
    with serving(recipe, overrides=overrides, schedule="F", seed=5) as url, chunks(url) as player:
        assert json.loads(player.recv())["steers"]
        sent = [ask(player, prompt="a red disc")]
        assert "1 to 100,000 characters" in ask(player, prompt=" ")
        assert "a request is JSON" in ask(player, keys="left")
        sent.append(ask(player, prompt="a blue ring", keys=["down", "other"]))
    made = [next(stream)]
    stream.set_prompt("a blue ring")
    stream.set_control("actions", {"down": 1})
    back = np.tile(np.eye(4), (2, 1, 1))
    back[:, 2, 3] = [0.08, 0.16]
    stream.set_control("camera", {"viewmats": back})
    made.append(next(stream))
    assert sent == list(map(as_jpeg, made))


def test_other_origins_and_other_users_are_refused(url):
    address = urlsplit(url)

    def status(path=f"/?{address.query}", **headers):
        connection = http.client.HTTPConnection(address.hostname, address.port)
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status

    assert address.hostname == "127.0.0.1"
    assert status() == status(Host="localhost:9", Origin="http://localhost:9") == 200  # ssh -L
    assert status("/") == status("/?token=%C3%A9") == 403
    assert status(Host=f"site.example:{address.port}") == status(Origin="null") == 403
    for origin in ("http://site.example", f"http://127.0.0.1:{address.port + 1}"):
        with pytest.raises(InvalidStatus, match="403"):
            chunks(url, origin=origin)


def test_the_newest_page_takes_over(url):
    with chunks(url) as first:
        first.recv()
        with chunks(url) as second:
            second.recv()
            assert isinstance(ask(second, prompt="a red disc"), bytes)
            with pytest.raises(ConnectionClosed, match="Another page has taken over"):
                first.recv(60)


def test_the_command_prints_its_address_and_ends_on_ctrl_c():
    command = [sys.executable, "-m", "fvtrain", "play", one_block("self_forcing_dmd")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with chunks(process.stdout.readline().split()[-1]) as player:
                assert not json.loads(player.recv())["steers"]
                assert isinstance(ask(player, prompt="a red disc moving up"), bytes)
                process.send_signal(signal.SIGINT)  # with the page still open
                assert process.wait(60) == 0
        finally:
            process.kill()


def test_what_cannot_be_played_is_refused(cli):
    assert "play needs a causal model" in cli("play", one_block("dmd"), status=2).err
    causal = ["play", one_block("self_forcing_dmd")]
    refusal = cli(*causal, *flags(["plugins.control_video={}"]), status=2)
    assert "play has no control to give" in refusal.err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on port {port}" in cli(*causal, "--port", port, status=2).err
