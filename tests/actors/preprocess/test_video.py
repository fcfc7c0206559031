"""Which frames are read from a file, and what becomes of a bad one."""

import io
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
import transformers as hf

from tests.tiny import picture
from tests.tiny.videos import film, pan
from vlmtap.actors.preprocess.video.clip import VideoModelInfo, read_clip
from vlmtap.actors.preprocess.video.decoding import VideoFile
from vlmtap.errors import BadRequestError
from vlmtap.types.request import Video
from vlmtap.types.settings import FrameSettings


def unscaled(sampler):
    return VideoModelInfo(
        sampler, FrameSettings(), scale=lambda pixels, count: pixels, most_frames=lambda frame: 1000
    )


TWO_A_SECOND = unscaled(hf.Qwen3VLVideoProcessor())
EVERY_FRAME = unscaled(hf.LlavaOnevisionVideoProcessor())


def decoded_whole(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx265"),
        ("matroska", "libx264"),
        ("webm", "libvpx"),
        ("avi", "mpeg4"),
        ("mpegts", "libx264"),
    ],
)
def test_sampled_frames_are_those_of_decoding_it_whole(container, codec):
    file = pan(frames=60, container=container, codec=codec)
    clip = read_clip(Video(file, frames=7), TWO_A_SECOND)
    chosen = [0, 10, 20, 30, 39, 49, 59]
    assert (clip.metadata.frames_indices, clip.times) == (chosen, pytest.approx([n / 10 for n in chosen]))
    assert np.array_equal(clip.frames, decoded_whole(file)[chosen])


@pytest.mark.parametrize(
    ("container", "options"),
    [("mp4", "open-gop=1:bframes=3"), ("avi", "bframes=3"), ("asf", "bframes=3"), ("mpeg", "bframes=3")],
)
def test_files_whose_frames_are_stored_out_of_order(container, options):
    file = pan(frames=100, container=container, options={"x264-params": f"{options}:b-adapt=0"})
    clip = read_clip(Video(file, frames=8), TWO_A_SECOND)
    assert np.array_equal(clip.frames, decoded_whole(file)[clip.metadata.frames_indices])


def test_the_processor_chooses_unless_it_is_told():
    file = pan(frames=40)
    counts = [
        len(read_clip(Video(file, **asked), sampler).frames)
        for sampler, asked in [
            (TWO_A_SECOND, {}),
            (TWO_A_SECOND, {"fps": 3}),
            (EVERY_FRAME, {}),
            (EVERY_FRAME, {"fps": 1}),
        ]
    ]
    assert counts == [8, 12, 40, 4]


def test_a_long_file_is_not_decoded_whole(monkeypatch):
    decoded, decode = [], VideoFile._decode
    monkeypatch.setattr(
        VideoFile, "_decode", lambda *given: (decoded.append(frame.pts) or frame for frame in decode(*given))
    )
    read_clip(Video(pan(frames=600, width=32, height=32), frames=4), TWO_A_SECOND)
    assert 4 <= len(decoded) <= 4 * 12


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_phone_s_rotation_and_mirroring(rotation, mirrored):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    (frame,) = read_clip(Video(film([pixels], rotation=rotation, mirrored=mirrored)), EVERY_FRAME).frames
    turned = np.rot90(pixels, rotation // 90)
    assert np.array_equal(frame > 128, (turned[:, ::-1] if mirrored else turned) > 128)


@pytest.mark.parametrize(("rotation", "shape"), [(0, (64, 192, 3)), (90, (192, 64, 3))])
def test_pixels_that_are_not_square(rotation, shape):
    file = pan(frames=2, rotation=rotation, sample_aspect_ratio=Fraction(2))
    assert read_clip(Video(file), EVERY_FRAME).frames[0].shape == shape


def hdr_signal(srgb, transfer):
    """An sRGB colour within HDR, with white at 203 nits, by the formulas of BT.2087 and BT.2100."""
    light = ((np.array(srgb) / 255 + 0.055) / 1.055) ** 2.4
    primaries = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * primaries @ light
    if transfer == "PQ":
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000) ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log((12 * scene).clip(1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize(("transfer", "code"), [("PQ", 16), ("HLG", 18)])
def test_hdr_is_tone_mapped(transfer, code):
    colours = [(200, 40, 60), (128, 128, 128), (255, 255, 255), (500, 500, 500)]
    pictures = [np.full((16, 16, 3), np.rint(255 * hdr_signal(one, transfer)), np.uint8) for one in colours]
    file = film(
        pictures, container="matroska", codec="ffv1", pix_fmt="bgr0", color_trc=code, color_primaries=9
    )
    *ordinary, white, highlight = read_clip(Video(file), EVERY_FRAME).frames[:, 0, 0].astype(int)
    assert np.abs(np.array(ordinary) - colours[:2]).max() <= 4
    assert 235 < white.min() <= white.max() < highlight.min()


def copy_packets(file, output, seconds):
    """Adds a file's frames to an open file without re-encoding them, so many seconds later."""
    with av.open(io.BytesIO(file)) as source:
        if not output.streams:
            output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                shift = int(seconds / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts + shift,
                    packet.dts + shift,
                    output.streams[0],
                )
                output.mux(packet)


def test_frames_of_another_size_are_scaled_to_the_first():
    with av.open(file := io.BytesIO(), "w", "webm") as output:
        for seconds, (width, height, grey) in enumerate([(96, 64, 50), (48, 32, 200)]):
            pictures = [np.full((height, width, 3), grey, np.uint8)] * 10
            copy_packets(film(pictures, container="webm", codec="libvpx"), output, seconds)
    clip = read_clip(Video(file.getvalue()), EVERY_FRAME)
    assert clip.frames.shape == (20, 64, 96, 3)
    assert clip.frames[:, 0, 0, 0].tolist() == pytest.approx([50] * 10 + [200] * 10, abs=3)
    assert clip.times == pytest.approx(np.arange(20) / 10)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_at_a_variable_rate_frames_are_chosen_by_their_times(container):
    milliseconds = [*range(0, 2000, 40), *range(2000, 10_000, 500), 9960]
    file = pan(len(milliseconds), rate=25, container=container, milliseconds=milliseconds, max_b_frames=0)
    clip = read_clip(Video(file, frames=10), EVERY_FRAME)
    assert clip.times == clip.metadata.timestamps == pytest.approx(range(10))
    assert clip.metadata.sampled_fps == pytest.approx(1, abs=0.01)
    assert np.array_equal(clip.frames, decoded_whole(file)[[0, 25, *range(50, 66, 2)]])


def test_an_mp4_s_last_frame_does_not_take_the_duration_of_a_reordered_one():
    file = pan(frames=4, milliseconds=[0, 100, 3000, 4900])
    assert read_clip(Video(file, fps=1), EVERY_FRAME).metadata.duration < 6


def test_a_frame_that_stays_on_the_screen_is_chosen_again():
    file = pan(frames=4, container="matroska", milliseconds=[0, 100, 3000, 4900])
    assert read_clip(Video(file, fps=1), EVERY_FRAME).times == [0, 0.1, 0.1, 3, 3]
    assert read_clip(Video(file, frames=2, start=1, end=2), EVERY_FRAME).times == [0.1, 0.1]


@pytest.mark.parametrize(
    ("start", "end", "first", "last"),
    [(1, 2, 10, 20), (4, 5.5, 40, 55), (None, 0.3, 0, 3), (5.65, None, 57, 59), (5, 1e308, 50, 59)],
)
def test_a_clip_s_bounds(start, end, first, last):
    file = pan(frames=60)
    clip = read_clip(Video(file, start=start, end=end), EVERY_FRAME)
    assert np.array_equal(clip.frames, decoded_whole(file)[first : last + 1])
    assert clip.times == pytest.approx(np.arange(first, last + 1) / 10)
    assert clip.metadata.timestamps == pytest.approx(np.arange(last + 1 - first) / 10)


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [(2, 1, "after its start"), (-1, 1, "start"), (float("nan"), 1, "start"), (1000, 2000, "3 s long")],
)
def test_wrong_bounds_are_refused(start, end, cause):
    with pytest.raises(BadRequestError, match=cause):
        read_clip(Video(pan(), start=start, end=end), EVERY_FRAME)


def test_an_mp4_that_was_trimmed_without_re_encoding():
    whole, trimmed = pan(frames=40), io.BytesIO()
    with av.open(trimmed, "w", "mp4") as output:  # Its edit list hides the frames before time 0.
        copy_packets(whole, output, Fraction(-27, 10))
    assert np.array_equal(read_clip(Video(trimmed.getvalue()), EVERY_FRAME).frames, decoded_whole(whole)[27:])


FILES = {
    "mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "3gp": {},
    "matroska": {},
    "webm": {"codec": "libvpx", "muxer": {"live": "1"}},
    "avi": {"codec": "mpeg4"},
    "mpegts": {},
    "mpeg": {"codec": "mpeg2video", "rate": 25},
    "flv": {},
    "ogg": {"codec": "libvpx"},
    "asf": {"codec": "wmv2"},
    "gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


@pytest.mark.parametrize("container", FILES)
def test_a_file_that_is_cut_short_is_refused(container):
    file = pan(container=container, **FILES[container])
    assert len(read_clip(Video(file), EVERY_FRAME).frames) == 30
    for share in (0.37, 0.55, 0.71, 0.9):
        with pytest.raises(BadRequestError, match=r"cut short|damaged"):
            read_clip(Video(file[: int(share * len(file)) | 1], frames=1), EVERY_FRAME)


@pytest.mark.parametrize(("container", "codec"), [("avi", "mpeg4"), ("matroska", "libx264")])
def test_a_file_that_declares_its_length_and_is_cut_between_two_frames(container, codec):
    file = pan(container=container, codec=codec)
    with av.open(io.BytesIO(file)) as opened:
        packet = list(opened.demux(video=0))[15]
        end = file.index(bytes(packet), packet.pos) + packet.size
    with pytest.raises(BadRequestError, match="cut short"):
        read_clip(Video(file[:end], frames=1), EVERY_FRAME)


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi", "mpegts", "mpeg", "flv", "asf"])
def test_sound_that_outlasts_the_picture_is_no_cut(container):
    with av.open(file := io.BytesIO(), "w", container) as output:
        video = output.add_stream("libx264", 10, width=32, height=32)
        audio = output.add_stream("mp3" if container == "flv" else "mp2", 44100, layout="mono")
        for seed in range(10):
            output.mux(video.encode(av.VideoFrame.from_ndarray(picture(32, 32, seed), "rgb24")))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 3 * 44100), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 44100, 0
        output.mux([*video.encode(), *audio.encode(silence), *audio.encode()])
    clip = read_clip(Video(file.getvalue()), EVERY_FRAME)
    assert clip.times == pytest.approx(np.arange(10) / 10)


def test_a_transport_stream_that_is_cut_between_two_packets():
    file = pan(frames=40, width=320, height=240, container="mpegts")
    with av.open(io.BytesIO(file)) as container:
        *_, last_key = (packet.pos for packet in container.demux(video=0) if packet.is_keyframe)
    with pytest.raises(BadRequestError, match=r"cut short|damaged"):
        read_clip(Video(file[: last_key + 20 * 188], frames=1), EVERY_FRAME)


def test_recordings_that_were_joined_end_to_end_keep_their_order():
    parts = [pan(seed=seed, container="mpeg", codec="mpeg2video", rate=25) for seed in range(2)]
    clip = read_clip(Video(b"".join(parts)), EVERY_FRAME)
    assert np.array_equal(clip.frames, np.concatenate([decoded_whole(part) for part in parts]))


def test_blu_ray_s_longer_packets_and_a_phone_s_trailer_are_no_cut():
    for file in (pan(container="mpegts", muxer={"mpegts_m2ts_mode": "1"}), pan() + b"a phone's own data"):
        assert len(read_clip(Video(file), EVERY_FRAME).frames) == 30


def scrambled(file):
    middle = len(file) // 2
    return file[:middle] + bytes(range(256)) * 2 + file[middle + 512 :]


@pytest.mark.parametrize(
    "file",
    [b"", b"not a video", pan()[:2000], scrambled(pan()), b"ffconcat version 1.0\nfile a.mp4\n"],
    ids=["empty", "text", "cut short", "scrambled", "playlist"],
)
def test_a_damaged_file_is_refused(file):
    with pytest.raises(BadRequestError, match=r"damaged|cut short"):
        read_clip(Video(file), EVERY_FRAME)


def test_a_list_of_frames_is_used_as_given():
    frames = tuple(picture(20, 10, seed) for seed in range(3))
    clip = read_clip(Video(frames, fps=4), TWO_A_SECOND)
    assert (clip.times, np.array_equal(clip.frames, frames)) == ([0, 0.25, 0.5], True)
    with pytest.raises(BadRequestError, match="one size"):
        read_clip(Video((*frames, picture(9, 9))), TWO_A_SECOND)
    with pytest.raises(BadRequestError, match="drop start and end"):
        read_clip(Video(frames, start=1), TWO_A_SECOND)


def test_a_process_can_fork_after_a_thread_has_decoded():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(read_clip, Video(pan(frames=2, width=320, height=240)), EVERY_FRAME).result()
        (child := multiprocessing.get_context("fork").Process(target=int)).start()
        child.join(20)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("profile", "compatible_with", "read"), [(5, 0, False), (10, 0, False), (8, 4, True)]
)
def test_dolby_vision_is_read_only_with_an_ordinary_base_layer(profile, compatible_with, read):
    file = pan(frames=2)
    at = file.rindex(b"btrt")  # The bit rates are optional, so the configuration can take their place.
    record = b"dvcC" + bytes([1, 0, profile << 1, 0b1101, compatible_with << 4]).ljust(12, b"\0")
    file = file[:at] + record + file[at + len(record) :]
    if read:
        assert len(read_clip(Video(file), EVERY_FRAME).frames) == 2
    else:
        with pytest.raises(BadRequestError, match=f"Dolby Vision profile {profile}"):
            VideoFile(file)
