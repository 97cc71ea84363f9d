from pathlib import Path

import pytest

from nnkit import InputError
from nnkit.data import Utterance, Vocabulary, read_data_directory

TABLES = {
    "wav.scp": "a my audio/one.wav\nb two.flac\n",
    "text": "a één twee\nb drie\n",
    "utt2spk": "a ann\nb bo\n",
}
EXPECTED = [
    Utterance("a", Path("my audio/one.wav"), words=("één", "twee"), speaker="ann"),
    Utterance("b", Path("two.flac"), words=("drie",), speaker="bo"),
]


def read(directory, tables, transcribed=True):
    for name, content in tables.items():
        if content is not None:
            (directory / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
    return read_data_directory(directory, transcribed=transcribed)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.replace("\nb", "\n\ufeffb"),
        lambda text: "\n" + text.replace("\n", " \t\n\n"),
        lambda text: text.replace("a ", "  a\t ", 1).rstrip(),
        lambda text: text.replace("é", "e\u0301").replace("n t", "n\xa0t"),
    ],
    ids=[
        "clean",
        "crlf",
        "cr",
        "boms",
        "blank lines",
        "tabs",
        "decomposed accents and no-break spaces",
    ],
)
def test_tables_as_people_save_them(tmp_path, resave):
    assert read(tmp_path, {name: resave(text) for name, text in TABLES.items()}) == EXPECTED


def test_segments_name_parts_of_recordings(tmp_path):
    tables = {"wav.scp": "r x.wav\n", "segments": "b r 1.5 -1\na r 0 1.25\n", "text": "a p\nb q\n"}
    assert read(tmp_path, tables) == [
        Utterance("b", Path("x.wav"), 1.5, None, ("q",)),
        Utterance("a", Path("x.wav"), 0, 1.25, ("p",)),
    ]


def test_decoding_needs_only_recordings(tmp_path, caplog):
    utterances = read(tmp_path, {"wav.scp": TABLES["wav.scp"], "text": "b\nc x\n"}, False)
    assert [utterance.words for utterance in utterances] == [None, ()]
    assert "1 keys, such as c, have no recording" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wav.scp": None}, "wav.scp: No such file"),
        ({"text": None}, "text: No such file"),
        ({"wav.scp": "\n"}, "wav.scp: lists no utterances"),
        ({"text": "a one\n"}, "text: b has no transcript"),
        ({"text": "a one\nb two\nc three\n"}, "text:3: c has no recording"),
        ({"text": "a one\nb two\na three\n"}, "text:3: a is repeated; it is first at .*text:1"),
        ({"text": "a one\nb één\n".encode("latin-1")}, "text:2: not UTF-8"),
        ({"text": "a one\nb two\n".encode("utf-16-le")}, "text:1: has a NUL byte"),
        ({"text": "a one\nb \x1b[32mtwo\n"}, "text:2: has the control character '.x1b'"),
        ({"wav.scp": "é x.wav\n", "text": "e\u0301 x\n"}, "^[^\n]*text:1: .*encoded differently.$"),
        ({"wav.scp": "a\nb y.wav\n"}, "wav.scp:1: a has no path"),
        ({"wav.scp": "a x.wav\nb sox y.sph -t wav - | \n"}, "wav.scp:2: b is a command"),
        ({"utt2spk": "a ann b\n"}, "utt2spk:1: expected 'key speaker'"),
        ({"segments": "a a 0 1\nb r 0 1\n"}, "segments:2: b is part of r, which is not in"),
        ({"segments": "a a 0 1,5\nb b 0 1\n"}, "segments:1: a: found 'a 0 1,5'"),
        ({"segments": "a a 2 1\nb b 0 nan\n"}, "segments:1: a: runs from.*\n.*segments:2"),
    ],
)
def test_a_fault_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, TABLES | change)


def test_many_faults_are_counted(tmp_path):
    with pytest.raises(InputError, match="and 15 more"):
        read(tmp_path, {"wav.scp": "".join(f"k{n} x.wav\n" for n in range(25)), "text": ""})


def test_a_model_with_decomposed_tokens_still_meets_the_transcripts(tmp_path):
    vocabulary = Vocabulary(unit="words", tokens=("twee", "e\u0301e\u0301n"))
    words = read(tmp_path, TABLES)[0].words
    assert vocabulary.encode(words) == [2, 1]
    assert vocabulary.decode([2, 1]) == words
