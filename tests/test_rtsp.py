"""RTSP cameras, through a real server on loopback, and how little of their video is decoded."""

import itertools
import socket
import time
from contextlib import closing
from types import SimpleNamespace

import av
import numpy as np
import pytest

from camera import color_of, open_camera, self_signed, trouble_of, wait_for
from edge_fsdil.cameras import address, devices, streams
from edge_fsdil.cameras.schedule import FrameSchedule
from pictures import picture
from rtsp import HAS_SERVER, RtspServer, write_clip

needs_server = pytest.mark.skipif(not HAS_SERVER, reason="mediamtx or ffmpeg is not on PATH")


def clip(folder, name, scale=1, count=25, **options):
    frames = (picture(name, seed=seed).repeat(2 * scale, 0).repeat(2 * scale, 1) for seed in range(count))
    return write_clip(folder / f"{name}.mp4", frames, **{"keyframe_every": 5} | options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RtspServer(certificate=self_signed(tmp_path_factory.mktemp("tls"))) as running:
        yield running


@needs_server
@pytest.mark.parametrize(
    ("codec", "b_frames", "fps", "is_encrypted"),
    [("h264", 0, None, True), ("h264", 2, 2, False), ("h265", 2, 2, False)],
)
def test_a_stream_is_read_and_a_fresh_frame_comes_at_any_rate(server, tmp_path, codec, b_frames, fps, is_encrypted):
    url = server.play(clip(tmp_path, "green", codec=codec, b_frames=b_frames))
    if is_encrypted:
        url = f"rtsps://127.0.0.1:{server.tls_port}/camera"
    with open_camera(url, fps=fps and 0.001) as camera:
        first = camera.latest
        assert (first.pixels.size, color_of(first)) == ((128, 96), "green")
        fresh = camera.fresh_frame()
        assert fresh.number > first.number and color_of(fresh) == "green"


@needs_server
@pytest.mark.parametrize(("digest", "password"), [(True, "p#ss@w*rd+$&"), (False, "p#ss/w?rd @%zz[ü+")])
def test_a_login_with_any_characters_works_and_each_mistake_has_its_own_cause(tmp_path, digest, password):
    with RtspServer(("admin", password), digest) as server:
        url = server.play(clip(tmp_path, "red"))
        refusal = trouble_of(url, user="admin", password="s3cret")
        assert "refuses the user name or password" in refusal and "RTSP digest to MD5" in refusal
        assert "asks for a login" in trouble_of(url)
        assert "nothing at this path" in trouble_of(server.url("other"), user="admin", password=password)
        with open_camera(url, user="admin", password=password) as camera:
            assert color_of(camera.latest) == "red"
        with open_camera(url.replace("://", f"://admin:{password}@")) as camera:
            assert color_of(camera.latest) == "red"
    assert "does not answer: connection refused" in trouble_of(url, user="admin", password="s3cret")


@needs_server
def test_a_rare_keyframe_is_waited_for_however_short_the_timeouts_are(server, tmp_path, monkeypatch):
    url = server.play(clip(tmp_path, "blue", count=100, keyframe_every=100))
    monkeypatch.setattr("edge_fsdil.cameras.camera.Camera._opening_seconds", lambda _: 2.0)
    with open_camera(url, timeout=2.0) as camera:
        assert color_of(camera.latest) == "blue"


@needs_server
def test_a_freeze_is_one_loss_and_a_restart_brings_the_new_size(tmp_path, monkeypatch):
    monkeypatch.setattr(address, "LEAST_READ_SECONDS", 2.0)
    monkeypatch.setattr(address, "OPEN_SECONDS", 1.0)
    with RtspServer() as server:
        url = server.play(clip(tmp_path, "red", b_frames=2))
        news = []
        with open_camera(url, lambda: news.append(time.monotonic()), timeout=1.5) as camera:
            server.freeze()
            wait_for(lambda: camera.is_lost)
            lost = time.monotonic()
            # By its next attempt, FFmpeg has handed out what it had buffered.
            wait_for(lambda: "timed out" in camera.trouble.cause)
            assert camera.latest is None and sum(moment > lost for moment in news) <= 1  # the loss itself
            server.stop()
            server.start().play(clip(tmp_path, "blue", scale=3))
            frame = wait_for(lambda: camera.latest)
            assert (frame.pixels.size, color_of(frame), camera.is_lost) == ((384, 288), "blue", False)


def test_a_silent_port_times_out(monkeypatch):
    monkeypatch.setattr(address, "OPEN_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"rtsp://me:s3cret@127.0.0.1:{silent.getsockname()[1]}/x"
        assert "does not answer: timed out" in trouble_of(url, timeout=0.2)


@needs_server
@pytest.mark.parametrize("decoder_works", [True, False])
def test_a_jetson_asks_its_hardware_decoder_and_falls_back_aloud(server, tmp_path, monkeypatch, notices, decoder_works):
    """The pipeline is checked as text, against a stand-in for OpenCV's capture."""
    pipelines = []

    def open_pipeline(pipeline, settings):
        pipelines.append(pipeline)
        padded = np.dstack([picture("blue")[..., ::-1], np.zeros((48, 64), np.uint8)])
        return SimpleNamespace(
            grab=lambda: time.sleep(0.02) or decoder_works, retrieve=lambda: (True, padded), release=lambda: None
        )

    monkeypatch.setattr(devices, "decodes_in_hardware", lambda: True)
    monkeypatch.setattr(devices, "keep_plugins_off_stdout", lambda: None)
    monkeypatch.setattr(devices, "_open_pipeline", open_pipeline)
    with open_camera(server.play(clip(tmp_path, "red", codec="h265")), user="me", password='a" ! b\\') as camera:
        assert color_of(camera.latest) == ("blue" if decoder_works else "red")
    assert ("so the CPU decodes" in notices.text) != decoder_works
    assert 'user-pw="a\\" ! b\\\\" ' in pipelines[0] and "! rtph265depay ! h265parse ! nvv4l2decoder !" in pipelines[0]


def looks_at(path, fps, monkeypatch):
    """Plays a clip of 25 frames a second on a pretended clock. Gives the looks, and how many packets were decoded."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(streams, "time", clock)
    monkeypatch.setattr("edge_fsdil.cameras.schedule.time", clock)
    with closing(av.open(str(path))) as container:
        decoder, looks, decoded = (
            streams.SparingDecoder(container.streams.video[0].codec_context, FrameSchedule(fps)),
            [],
            [],
        )
        decode = decoder._decode
        decoder._decode = lambda packet: decoded.append(packet) or decode(packet)
        for number, packet in enumerate(packet for packet in container.demux() if packet.size):
            clock.now = number / 25 + np.random.default_rng(number).uniform(0, 0.02)
            if frame := decoder.take(packet):
                looks.append((number, frame.to_ndarray(format="rgb24")))
    return looks, sum(packet is not None for packet in decoded)


@pytest.mark.parametrize(
    ("fps", "keyframe_every", "b_frames", "most_decoded"),
    [
        (1, 25, 0, 10),
        (1, 25, 2, 10),
        (1, 10, 0, 14),
        (0.2, 50, 0, 4),
        (1, 50, 0, 135),
        (2, 25, 2, 150),
        (2, 500, 0, 250),
    ],
)
def test_looks_are_current_and_regular_and_little_else_is_decoded(
    tmp_path, monkeypatch, fps, keyframe_every, b_frames, most_decoded
):
    frames = [np.full((32, 32, 3), number, np.uint8) for number in range(250)]
    path = write_clip(tmp_path / "clock.mp4", frames, keyframe_every=keyframe_every, b_frames=b_frames, qp="4")
    looks, decoded = looks_at(path, fps, monkeypatch)
    assert decoded <= most_decoded
    assert all(abs(pixels.mean() - number) <= 4 for number, pixels in looks)
    gaps = [(later[0] - earlier[0]) / 25 for earlier, later in itertools.pairwise([*looks, (249,)])]
    assert max(gaps) <= 1.3 / fps and len(looks) <= 10 * fps + 1


def test_a_change_of_size_inside_a_stream_is_followed(tmp_path, monkeypatch):
    parts = [write_clip(tmp_path / f"{side}.h264", [np.zeros((side, side, 3), np.uint8)] * 25) for side in (32, 128)]
    (tmp_path / "both.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    looks, _ = looks_at(tmp_path / "both.h264", 1, monkeypatch)
    assert [pixels.shape[0] for _, pixels in looks] == [32, 128]
