"""Audio as people have it. WAV files are put together here, byte by byte, not by soundfile."""

import struct

import numpy as np
import pytest
import soundfile
from scipy.io import wavfile

from nnkit._core.errors import InputError
from nnkit.data import (
    FeatureConfig,
    Utterance,
    compute_features,
    load_features,
    read_audio,
    read_data_directory,
)
from tests.helpers import assert_close, kaldi_arrays, noise

# Longer than a block, and exact in 8 bits.
SAMPLES = (noise(0, 70000) * 20).round() * 256
CONFIG = FeatureConfig(sample_rate=8000)
_SUBFORMAT = bytes.fromhex("000000001000800000aa00389b71")
ENCODINGS = {
    "8": (1, (SAMPLES / 256 + 128).astype("u1")),
    "16": (1, SAMPLES.astype("<i2")),
    "24": (1, (SAMPLES * 256).astype("<i4").view("u1").reshape(-1, 4)[:, :3]),
    "32": (1, (SAMPLES * 65536).astype("<i4")),
    "float": (3, (SAMPLES / 32768).astype("<f4")),
    "double": (3, (SAMPLES / 32768).astype("<f8")),
}


def wav(encoding="16", extensible=False, sizes=None):
    tag, array = ENCODINGS[encoding]
    content = array.tobytes()
    width = len(content) // len(SAMPLES)
    form = struct.pack(
        "<HHIIHH", 0xFFFE if extensible else tag, 1, 8000, 8000 * width, width, 8 * width
    )
    if extensible:
        form += struct.pack("<HHIH", 22, 8 * width, 4, tag) + _SUBFORMAT
    chunks = b"WAVEfmt " + struct.pack("<I", len(form)) + form + b"JUNK\3\0\0\0abc\0data"
    riff, size = sizes or (len(chunks) + 4 + len(content), len(content))
    return b"RIFF" + struct.pack("<I", riff) + chunks + struct.pack("<I", size) + content


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("extensible", [False, True])
def test_every_wav_gives_the_same_samples(tmp_path, encoding, extensible):
    path = tmp_path / "a.wav"
    path.write_bytes(wav(encoding, extensible))
    assert len(wavfile.read(path)[1]) == len(SAMPLES)
    streamed = [(0, 0), (36, 0), (0xFFFFFFFF, 0), (0xFFFFFFFF,) * 2, (0x7FFFF024, 0x7FFFF000)]
    for sizes in None, *streamed:
        path.write_bytes(wav(encoding, extensible, sizes))
        assert_close(read_audio(path, 8000), SAMPLES, 0)
        assert_close(read_audio(path, 8000, 0.25, 8.5), SAMPLES[2000:68000], 0)


def test_a_streaming_header_from_a_command_gives_kaldi_s_features(kaldi, tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(sizes=(0, 0)).replace(b"JUNK\3", b"JUNK\4"))
    (tmp_path / "wav.scp").write_text(f"a cat {tmp_path}/a.wav |\n")
    flags = "--sample-frequency=8000", "--dither=0"
    kaldi("compute-fbank-feats", *flags, f"scp:{tmp_path}/wav.scp", f"ark:{tmp_path}/out")
    utterances = read_data_directory(tmp_path, allow_commands=True)
    features = load_features(utterances, CONFIG, allow_commands=True)
    assert_close(features, kaldi_arrays(tmp_path / "out"))


def test_what_follows_an_empty_recording_is_not_taken_for_audio(tmp_path):
    content = wav(sizes=(0, 0))[:56] + b"LIST" + struct.pack("<I", 1000) + bytes(1000)
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(content) - 8) + content[8:])
    with pytest.raises(InputError, match="has no samples"):
        read_audio(tmp_path / "a.wav", 8000)


@pytest.mark.parametrize(
    ("name", "subtype"),
    [("a.flac", "PCM_S8"), ("a.flac", "PCM_24"), ("a.ogg", "VORBIS"), ("a.mp3", None)],
)
def test_blocks_of_a_compressed_file_join_up(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, np.tile(SAMPLES, 3) / 32768, 8000, subtype)
    whole = soundfile.read(tmp_path / name, dtype="float32")[0] * 32768
    assert_close(read_audio(tmp_path / name, 8000), whole)


@pytest.fixture
def stereo(tmp_path):
    both = np.stack([SAMPLES, SAMPLES[::-1]], axis=1).astype(np.int16)
    wavfile.write(tmp_path / "stereo.wav", 8000, both)
    (tmp_path / "wav.scp").write_text(f"r {tmp_path}/stereo.wav\n")
    return tmp_path / "stereo.wav"


@pytest.mark.parametrize("channel", [0, 1])
def test_a_channel_is_kaldi_s(kaldi, stereo, tmp_path, channel):
    flags = "--sample-frequency=8000", "--dither=0", f"--channel={channel}"
    kaldi("compute-fbank-feats", *flags, f"scp:{tmp_path}/wav.scp", f"ark:{tmp_path}/out")
    config = FeatureConfig(sample_rate=8000, channel=channel)
    assert_close(load_features([Utterance("r", stereo)], config), kaldi_arrays(tmp_path / "out"))


def test_a_segment_may_name_its_channel(stereo, tmp_path):
    (tmp_path / "segments").write_text("a r 0 1 1\nb r 0 1\n")
    config = FeatureConfig(sample_rate=8000, channel=0)
    expected = [compute_features(each[:8000], config) for each in (SAMPLES[::-1], SAMPLES)]
    assert_close(load_features(read_data_directory(tmp_path), config), expected, 0)


@pytest.mark.parametrize(
    ("rate", "options", "message"),
    [
        (8000, {}, r"2 channels, expected one\..*features\.channel: 0; .*pass --channel 0\.$"),
        (8000, {"channel": 2}, "has no channel 2"),
        (16000, {"channel": 0}, r"8000 Hz, expected 16000.*resample: true; .*pass --resample\.$"),
        (16000, {}, "16000 Hz, and it has 2 channels.*pass --resample --channel 0"),
    ],
)
def test_nothing_is_converted_unasked(stereo, rate, options, message):
    with pytest.raises(InputError, match=message):
        read_audio(stereo, rate, **options)


def tones(rate, frequencies):
    times = np.arange(10 * rate) / rate
    return sum(4000 * np.sin(2 * np.pi * frequency * times) for frequency in frequencies)


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_resampling_keeps_the_tones_that_fit_and_drops_the_rest(tmp_path, rate):
    kept, dropped = [210, 1333, 3100], [9000] * (rate > 18000)
    wavfile.write(tmp_path / "a.wav", rate, np.float32(tones(rate, kept + dropped) / 32768))
    expected, inside = tones(16000, kept), slice(400, -400)
    found = read_audio(tmp_path / "a.wav", 16000, resample=True)
    assert_close(found[inside], expected[inside], 1e-3)
    part = read_audio(tmp_path / "a.wav", 16000, 2, 3, resample=True)
    assert_close(part[inside], expected[32000:48000][inside], 1e-3)
    config = FeatureConfig(resample=True)
    features = load_features([Utterance("a", tmp_path / "a.wav")], config)
    assert_close(features, [compute_features(found, config)], 0)


def test_conversions_are_stored_only_when_used():
    assert not {"channel", "resample"} & set(CONFIG.model_dump())
    config = FeatureConfig(channel=0, resample=True)
    assert FeatureConfig.parse(config.model_dump(mode="json"), "model") == config
