import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from nnkit import InputError
from nnkit.data import FeatureConfig, Utterance, compute_features, load_features, read_audio
from tests.helpers import assert_close, kaldi_arrays, noise

SAMPLES = (noise(0, 8000) * 2000 + 6000 * np.sin(np.arange(8000) ** 1.3 / 40)).astype(np.int16)


@pytest.fixture
def recording(tmp_path):
    soundfile.write(tmp_path / "a.wav", SAMPLES, 8000)
    return tmp_path / "a.wav"


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, []),
        ({"kind": "mfcc"}, []),
        ({"use_energy": True, "snip_edges": False}, ["--use-energy=true", "--snip-edges=false"]),
        (
            {"mel_bins": 40, "frame_length_ms": 32, "frame_shift_ms": 8, "low_frequency": 60},
            ["--num-mel-bins=40", "--frame-length=32", "--frame-shift=8", "--low-freq=60"],
        ),
        (
            {"kind": "mfcc", "cepstra": 23, "high_frequency": -200, "use_energy": False},
            ["--num-ceps=23", "--high-freq=-200", "--use-energy=false"],
        ),
    ],
)
def test_a_segment_s_features_are_kaldi_s(kaldi, recording, tmp_path, options, flags):
    config = FeatureConfig(sample_rate=8000, **options)
    (tmp_path / "scp").write_text(f"r {recording}\n")
    (tmp_path / "segments").write_text("u r 0.12345 0.87658\n")
    cut, output = f"ark:{tmp_path / 'cut'}", tmp_path / "features"
    kaldi("extract-segments", f"scp:{tmp_path / 'scp'}", tmp_path / "segments", cut)
    flags = ["--sample-frequency=8000", "--dither=0", *flags]
    kaldi(f"compute-{config.kind}-feats", *flags, cut, f"ark:{output}")
    features = load_features([Utterance("u", recording, 0.12345, 0.87658)], config)
    assert_close(features, kaldi_arrays(output))


@pytest.mark.parametrize(
    ("name", "subtype"), [("a b.wav", "PCM_24"), ("f.wav", "FLOAT"), ("é.flac", "PCM_16")]
)
def test_every_encoding_is_on_the_int16_scale(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, SAMPLES / 32768, 8000, subtype)
    assert_close(read_audio(tmp_path / name, 8000), SAMPLES, 0)
    assert_close(read_audio(tmp_path / name, 8000, 0.5, 1.2), SAMPLES[4000:], 0)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_text("words"), "cannot be read as audio"),
        (lambda path: path.write_bytes(b""), "cannot be read as audio"),
        (lambda path: soundfile.write(path, SAMPLES, 16000), "16000 Hz, expected 8000 Hz"),
        (lambda path: soundfile.write(path, SAMPLES.reshape(-1, 2), 8000), "has 2 channels"),
        (lambda path: soundfile.write(path, SAMPLES[:0], 8000), "has no samples"),
        (lambda path: soundfile.write(path, [np.nan], 8000, "FLOAT"), "NaN or infinite"),
    ],
)
def test_unusable_audio_is_named(recording, tmp_path, write, message):
    write(tmp_path / "bad.wav")
    utterances = [Utterance("good", recording), Utterance("key", tmp_path / "bad.wav")]
    with pytest.raises(InputError, match=f"^key: .*bad.wav: .*{message}"):
        load_features(utterances, FeatureConfig(sample_rate=8000))


def test_a_codec_that_cannot_seek_gives_its_segments(tmp_path):
    soundfile.write(tmp_path / "a.wav", SAMPLES, 8000, "GSM610")
    decoded = soundfile.read(tmp_path / "a.wav", 8000, dtype="int16")[0]
    assert_close(read_audio(tmp_path / "a.wav", 8000, 0.25, 0.5), decoded[2000:4000], 0)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3"])
def test_a_truncated_recording_is_refused(tmp_path, name):
    path = tmp_path / name
    soundfile.write(path, np.tile(SAMPLES, 4), 8000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name}: .*(truncated|cannot be read)"):
        read_audio(path, 8000)


def test_headers_that_were_written_to_a_pipe(recording, tmp_path):
    content = recording.read_bytes()
    recording.write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert_close(read_audio(recording, 8000), SAMPLES, 0)
    soundfile.write(tmp_path / "a.flac", SAMPLES, 8000)
    content = (tmp_path / "a.flac").read_bytes()
    (tmp_path / "a.flac").write_bytes(content[:22] + bytes(4) + content[26:])
    with pytest.raises(InputError, match="its header gives no length"):
        read_audio(tmp_path / "a.flac", 8000)


@pytest.mark.parametrize(("start", "end"), [(1.0, 1.2), (0.0, 1.6), (3.0, None)])
def test_a_segment_outside_its_recording_is_refused(recording, start, end):
    with pytest.raises(InputError, match="lasts 1 s, so it has no part"):
        read_audio(recording, 8000, start, end)


@pytest.mark.parametrize("kind", ["fbank", "mfcc"])
@pytest.mark.parametrize("use_energy", [True, False])
def test_the_offset_for_a_gain_is_that_of_louder_audio(kind, use_energy):
    config = FeatureConfig(kind=kind, sample_rate=8000, use_energy=use_energy)
    quiet = compute_features(SAMPLES / 10, config)
    assert_close(quiet + config.offset_for_gain(20), compute_features(SAMPLES, config))


@settings(max_examples=60)
@given(
    st.fixed_dictionaries(
        {
            "kind": st.sampled_from(["fbank", "mfcc"]),
            "sample_rate": st.sampled_from([1000, 8000, 44100]),
            "frame_length_ms": st.floats(2, 60),
            "frame_shift_ms": st.floats(1, 80),
            "mel_bins": st.integers(3, 90),
            "cepstra": st.integers(1, 13),
            "high_frequency": st.sampled_from([0, -400, 450]),
            "snip_edges": st.booleans(),
        }
    ),
    st.sampled_from([1, 150, 8000]),
)
def test_a_config_is_refused_or_gives_finite_features(options, samples):
    try:
        config = FeatureConfig.parse(options, "test")
    except InputError:
        return
    features = compute_features(SAMPLES[:samples], config)
    assert features.shape[1] == config.dimension
    assert np.isfinite(features).all()
