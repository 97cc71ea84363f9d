"""A recording is read whole or refused, whichever part of it is asked for."""

import itertools
import os
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from nnkit import InputError
from nnkit.data import (
    FeatureConfig,
    Utterance,
    audio_files,
    cache_features,
    compute_features,
    load_features,
    read_audio,
    read_data_directory,
)
from tests.helpers import assert_close, kaldi_arrays

RATE = 16000
CONFIG = FeatureConfig()
NOISE = np.random.default_rng(0).normal(0, 0.1, 5 * RATE)
# A variable bit rate is then far from its first frame's.
LOUD_THEN_QUIET = np.r_[NOISE[:RATE], 0.1 * np.sin(np.arange(4 * RATE) * 0.05)]
ID3 = b"ID3\3\0\0\0\0\2\1" + b"TIT2\0\0\0\3\0\0\0\xe9\xff".ljust(257, b"\0")
FORMATS = [
    *itertools.product(["WAV", "W64", "AIFF"], ["PCM_16", "FLOAT", "IMA_ADPCM", "GSM610"]),
    *itertools.product(["WAVEX", "RF64", "AU", "CAF", "NIST"], ["PCM_24", "ULAW"]),
    ("AU", "G721_32"),
    ("CAF", "ALAC_16"),
    ("SVX", "PCM_16"),
    ("NIST", "PCM_16"),
    ("FLAC", "PCM_16"),
    ("OGG", "VORBIS"),
    ("OGG", "OPUS"),
    ("MP3", "MPEG_LAYER_III"),
]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encoded(form, subtype=None, samples=NOISE, rate=RATE, **options):
    soundfile.write("encoded", samples, rate, subtype, format=form, **options)
    return Path("encoded").read_bytes()


def read(content, *span, rate=RATE, **options):
    Path("a").write_bytes(content)
    return read_audio("a", rate, *span, **options)


def mp3(samples=LOUD_THEN_QUIET, rate=RATE):
    """With its length frame, and without."""
    content = encoded("MP3", None, samples, rate, bitrate_mode="VARIABLE", compression_level=0.2)
    assert b"Xing" in content[:60]
    return content, content[content.index(content[:2], 180) :]


def assert_parts_match(whole, **options):
    for first in [*range(1, len(whole) - 900, 9973), len(whole) - 2000, len(whole) - 900]:
        part = read_audio("a", RATE, first / RATE, (first + 900) / RATE, **options)
        np.testing.assert_array_equal(part, whole[first : first + 900])


def assert_refused(content, message="truncated", **options):
    for span in (), (0, 0.1):
        with pytest.raises(InputError, match=f"^a: .*{message}"):
            read(content, *span, **options)


@pytest.mark.parametrize(("form", "subtype"), FORMATS)
def test_a_file_is_read_whole_and_refused_if_cut(form, subtype):
    content = encoded(form, subtype)
    whole = read(content)
    assert_close(whole, soundfile.read("a", 10 * RATE, dtype="float32")[0] * 32768)
    assert_parts_match(whole)
    sizes = np.random.default_rng(1).integers(20, len(content) - 3, 8)
    for size in *sizes, len(content) // 2, len(content) - 3, 44 + 4096:
        assert_refused(content[:size], "(truncated|has no samples)")


@pytest.mark.parametrize(("form", "subtype"), [each for each in FORMATS if each[0] != "MP3"])
def test_joined_files_are_never_read_in_part(form, subtype):
    content = encoded(form, subtype) + encoded(form, subtype, NOISE[: 3 * RATE])
    assert_refused(content, "(joined|cannot be read)")


def test_a_second_header_is_found_across_two_reads():
    """The scan starts after the first 40 bytes, and reads a mebibyte at a time."""
    content = encoded("FLAC")
    assert_refused(content.ljust(38 + (1 << 20), b"\0") + content, "several FLAC files joined")


@pytest.mark.parametrize("form", sorted(soundfile.available_formats().keys() - {"RAW", "SD2"}))
def test_no_format_that_states_a_length_hides_a_cut(form):
    content = encoded(form, samples=NOISE[:RATE])
    if form in ("IRCAM", "PAF", "PVF"):
        assert len(read(content)) == RATE
    else:
        assert_refused(content[: len(content) // 2], "(truncated|cut would)", resample=True)


@pytest.mark.parametrize("form", ["WAV", "AIFF", "AU", "NIST"])
@pytest.mark.parametrize("endian", ["BIG", "LITTLE"])
def test_channels_and_byte_orders(form, endian):
    both = np.stack([NOISE, NOISE[::-1]], axis=1)
    content = encoded(form, "PCM_24", both, endian=endian)
    assert_close(read(content, channel=1), NOISE[::-1] * 32768)
    assert_refused(content[:-6], channel=1)


def test_a_cut_file_from_a_command_is_refused():
    Path("a").write_bytes(encoded("NIST")[:-2])
    with pytest.raises(InputError, match=r"^u: 'cat a \|': .*truncated"):
        load_features([Utterance("u", Path(), command="cat a |")], CONFIG, allow_commands=True)


@pytest.mark.parametrize("samples", [LOUD_THEN_QUIET, LOUD_THEN_QUIET[::-1]])
@pytest.mark.parametrize(
    ("before", "after"),
    [(b"", b""), (ID3, b"TAG".ljust(128)), (ID3 + bytes(99), b"APETAGEX" + bytes(range(256)) * 40)],
    ids=["bare", "id3", "padding and ape"],
)
def test_an_mp3_needs_no_length_frame(samples, before, after):
    full, bare = mp3(samples)
    expected = soundfile.read("encoded", dtype="float32")[0] * 32768
    assert_close(read(before + full + after), expected)
    whole = read(before + bare + after)
    # Only the length frame says how much the encoder added at each end.
    assert_close(whole[1105:][: len(samples)], expected)
    assert len(whole) < len(samples) + 1105 + 1152
    assert_parts_match(whole)
    assert_close(
        load_features([Utterance("u", Path("a"))], CONFIG), [compute_features(whole, CONFIG)]
    )
    assert_refused(before + bare[:-5], "ends inside a frame")


@pytest.mark.parametrize("between", [b"", ID3, b"TAG".ljust(128)], ids=["bare", "id3", "id3v1"])
def test_joined_mp3_files_are_all_read(between):
    first, second = mp3()[0], mp3(NOISE)[0]
    start, end = read(first), read(second)
    whole = read(first + between + second)
    assert_close(whole[: len(start)], start)
    shifts = range(len(start), len(whole) - len(end) + 1)
    shift = min(shifts, key=lambda at: np.abs(whole[at + 5000 :][:50] - end[5000:5050]).max())
    assert_close(whole[shift:][: len(end)], end)


def test_a_free_format_mp3_is_read_unless_it_was_joined():
    content = encoded("MP3", bitrate_mode="CONSTANT", compression_level=0.5)
    # At this rate no frame is padded, so all are of one size.
    frames = np.frombuffer(content, np.uint8).reshape(-1, content.index(content[:3], 40)).copy()
    frames[:, 2] &= 0x0F
    assert_close(read(frames.tobytes()), read(content))
    assert_refused(frames.tobytes() * 2, "several MP3 files joined")


def test_a_damaged_mp3_is_refused():
    bare = mp3()[1]
    assert_refused(bare[:3000] + bytes(2000) + bare[5000:], "is damaged at byte")
    with pytest.raises(InputError, match="changes its sample rate"):
        read(bare + mp3(rate=22050)[1])


def test_an_ogg_file_needs_all_of_its_pages_and_no_others():
    content = encoded("OGG")
    pages = [b"OggS" + page for page in content.split(b"OggS")[1:]]
    assert_refused(b"".join(pages[:-1]))
    assert_refused(b"".join(pages[:3] + pages[4:]), "is damaged at byte")
    assert_refused(content + encoded("OGG"), "several OGG files joined")
    assert len(read(content + b"TAG".ljust(128))) == len(NOISE)
    assert_refused(content[:15000] + bytes(9) + content[15009:], "is damaged at byte")


def resized(wav, riff, data):
    return wav[:4] + struct.pack("<I", riff) + wav[8:40] + struct.pack("<I", data) + wav[44:]


def test_a_wav_may_be_followed_by_tags_but_not_by_audio():
    content = encoded("WAV")
    for rest in ID3 * 40, b"LIST\0\x28\0\0" + bytes(range(256)) * 40, bytes(9000), b"\1\2\3":
        assert len(read(content + rest)) == len(NOISE)
    assert len(read(ID3 + content)) == len(NOISE)
    assert_refused(content + content, "(more than its header says|cannot be read)")
    assert_refused(encoded("AU") * 2, "more than its header says")
    assert_refused(resized(content, 2036, 2000), "more than its header says")


def test_telephone_audio_is_not_taken_for_a_chunk():
    # A-law's quietest samples are letters.
    content = encoded("WAV", "ALAW", NOISE[:RATE])
    assert_refused(content + b"UTUU" * 2000, "more than its header says")


@pytest.mark.parametrize("form", ["WAV", "AIFF", "OGG", "FLAC"])
def test_a_tag_does_not_hide_a_second_file(form):
    assert_refused((ID3 + encoded(form)) * 2, "(joined|cannot be read)")


def test_only_a_placeholder_size_means_a_stream():
    content = encoded("WAV")
    assert_refused(resized(content, len(content) - 8, 1 << 30))
    assert_refused(resized(content, 3_000_000_036, 3_000_000_000))
    piped = Utterance("u", Path(), command="cat a |")
    assert len(load_features([piped], CONFIG, allow_commands=True)[0]) == 498
    # What sox writes to a pipe.
    aiff = bytearray(encoded("AIFF"))
    for offset, size in (4, 0x7F00002E), (22, 0x3F800000), (42, 0x7F000008):
        struct.pack_into(">I", aiff, offset, size)
    assert_close(read(aiff), read(encoded("AIFF")), 0)
    # And FFmpeg.
    for offset in 4, 22, 42:
        struct.pack_into(">I", aiff, offset, 0)
    assert_close(read(aiff), read(encoded("AIFF")), 0)


def test_a_long_recording_s_segments_share_a_scan_until_it_changes(monkeypatch):
    monkeypatch.setattr(audio_files, "MIN_CACHED_BYTES", 0)
    demuxed, open_container = [], av.open
    monkeypatch.setattr(av, "open", lambda *a, **k: demuxed.append(1) or open_container(*a, **k))
    whole = read(mp3()[1])
    demuxed.clear()
    assert_close(read_audio("a", RATE, 1, 2), whole[RATE : 2 * RATE], 0)
    assert len(demuxed) == 1
    assert len(read(mp3(NOISE[:RATE])[0])) == RATE


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.m3u8", b"#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\nreal.mp3\n#EXT-X-ENDLIST\n"),
        ("list.mp3", b"ffconcat version 1.0\nfile real.mp3\n"),
        ("tagged.mp3", ID3 + b"ffconcat version 1.0\nfile real.mp3\n"),
        ("file:real.mp3", b"words"),
        ("concat:real.mp3", b"words"),
        ("guessed.au", b"words" * 1000),
    ],
)
def test_neither_a_name_nor_a_playlist_leads_to_other_audio(name, content):
    Path("real.mp3").write_bytes(mp3()[0])
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match="cannot be read as audio"):
        read_audio(name, RATE)


@pytest.mark.parametrize("form", ["WAV", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "OGG", "MP3"])
def test_a_changed_header_gives_samples_or_a_refusal_and_leaks_no_file(form):
    content, rng = encoded(form, samples=NOISE[:4000]), np.random.default_rng(2)
    opened = len(os.listdir("/dev/fd"))  # noqa: PTH208
    for _ in range(60):
        changed = np.frombuffer(content, np.uint8).copy()
        changed[rng.integers(0, 200 if form in ("NIST", "MP3") else 64, 2)] = rng.integers(
            0, 256, 2
        )
        try:
            samples = read(changed.tobytes(), channel=0, resample=True)
        except InputError:
            continue
        assert np.isfinite(samples).all()
    assert len(os.listdir("/dev/fd")) == opened  # noqa: PTH208


@pytest.mark.parametrize("rate", [1, 200, 2_000_000_000])
def test_an_absurd_sample_rate_is_not_converted(rate):
    content = bytearray(encoded("WAV"))
    struct.pack_into("<I", content, 24, rate)
    with pytest.raises(InputError, match=f"{rate} Hz, too far from 16000 Hz: the limit is 64"):
        read(content, resample=True)


def test_a_few_bytes_cannot_ask_for_gigabytes():
    content = bytearray(encoded("FLAC", samples=np.zeros(RATE)))
    struct.pack_into(">I", content, 22, 4_000_000_000)
    with pytest.raises(InputError, match="4,000,000,000 samples, over the limit of 256 a byte"):
        read(content)
    Path("a").write_bytes(encoded("WAV"))
    with pytest.raises(InputError, match=r"has no part 0 to 1e\+308"):
        cache_features([Utterance("u", Path("a"), 0, 1e308)], CONFIG, None)


def test_features_that_overflow_blame_the_recording():
    Path("a").write_bytes(encoded("WAV", "FLOAT", NOISE * 1e25))
    with pytest.raises(InputError, match=r"^u: is so loud"):
        load_features([Utterance("u", Path("a"))], CONFIG)


@pytest.fixture
def archive():
    """Three entries of one size, and their script. Returns their samples."""
    parts = (NOISE[: 3 * RATE] * 32768).round().reshape(3, -1)
    content, script = b"", ""
    for key, part in zip("abc", parts, strict=True):
        script += f"{key} my wav.ark:{len(content) + 2}\n"
        content += f"{key} ".encode() + encoded("WAV", samples=part.astype(np.int16))
    Path("my wav.ark").write_bytes(content)
    Path("wav.scp").write_text(script)
    return parts


def test_an_archive_of_wav_copy_gives_kaldi_s_features(kaldi):
    for index in range(3):
        soundfile.write(f"{index}.wav", NOISE[index : 9001 * (index + 1)], RATE)
    Path("files").write_text("a 0.wav\nb 1.wav\nc 2.wav\n")
    Path("segments").write_text("x c 0.5 1.5\ny a 0 -1\nz b 0.25 -1\n")
    kaldi("wav-copy", "scp:files", "ark,scp:wav.ark,wav.scp")
    kaldi("extract-segments", "scp:wav.scp", "segments", "ark:parts")
    kaldi("compute-fbank-feats", "--dither=0", "ark:parts", "ark:out")
    assert_close(load_features(read_data_directory("."), CONFIG), kaldi_arrays(Path("out")))


def test_the_cache_tells_an_archive_s_entries_apart(archive):
    for utterance, samples in zip(read_data_directory("."), archive, strict=True):
        assert_close(read_audio(utterance.path, RATE), samples, 0)
        store = cache_features([Utterance("same", utterance.path)], CONFIG, Path("cache"))
        assert_close(store[0], compute_features(samples, CONFIG), 0)


@pytest.mark.usefixtures("archive")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my wav.ark:3", "no WAV file starts at that offset"),
        ("my wav.ark:64094", "shorter than this entry says"),
        ("my wav.ark:99999", "ends before that offset"),
        ("other.ark:2", "no such file"),
    ],
)
def test_a_bad_entry_is_named(name, message):
    os.truncate("my wav.ark", 90000)
    with pytest.raises(InputError, match=f"^{name}: .*{message}"):
        read_audio(name, RATE)


def test_a_file_s_own_name_may_end_like_an_offset(archive):
    Path("my wav.ark:2").write_bytes(encoded("WAV"))
    assert len(read_audio("my wav.ark:2", RATE)) == len(NOISE)


def test_relative_paths_are_found_as_those_of_feats_scp_are(archive, tmp_path, monkeypatch):
    for folder in "data/train", "elsewhere":
        Path(folder).mkdir(parents=True)
    for value, name in enumerate(["data/train/x.wav", "x.wav", "y.wav", "elsewhere/y.wav"]):
        soundfile.write(name, np.full(9, value, np.int16), RATE)
    Path("data/train/wav.scp").write_text("x x.wav\ny y.wav\nz my wav.ark:2\n")
    monkeypatch.chdir("elsewhere")
    x, y, z = (read_audio(each.path, RATE) for each in read_data_directory("../data/train"))
    assert (x[0], y[0]) == (0, 3)
    assert_close(z, archive[0], 0)
