import gzip
import io
import os
import re
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from nnkit._core.errors import InputError
from nnkit._core.files import protecting_inputs
from nnkit.tables import open_lookup, open_table, read_table
from tests.tables.samples import MATRICES, SAMPLES, assert_holds, write


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


def test_text_as_people_edit_it():
    Path("my data.txt").write_bytes(b"\xef\xbb\xbfa\t[\r\n 1\t2\r\n\r\n 3 4]\r\n\r\nb [5 6; 7 8]")
    expected = {"a": np.float32([[1, 2], [3, 4]]), "b": np.float32([[5, 6], [7, 8]])}
    assert_holds("ark:my data.txt", expected)
    Path("a.scp").write_bytes(b"\xef\xbb\xbfa\tmy data.txt:5 \r\n\r\n b  my data.txt:27")
    assert_holds("scp:a.scp", expected)
    Path("utt2spk").write_bytes(b"a\tann \r\n\r\nb bo")
    assert dict(read_table("ark:utt2spk", "token")) == SAMPLES["token"]


def test_gzip_and_the_standard_streams(capfdbinary, monkeypatch):
    write("ark:-", MATRICES)
    write("ark:a.gz", MATRICES)
    zipped = Path("a.gz").read_bytes()
    assert gzip.decompress(zipped) == capfdbinary.readouterr().out
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(zipped))))
    assert_holds("ark:-", MATRICES)
    Path("a.scp").write_text("long a.gz:5\n")
    assert_holds("scp:a.scp", {"long": MATRICES["long"]})


@pytest.mark.parametrize("specifier", ["ark:a", "ark,t:a"])
@pytest.mark.parametrize("kind", ["matrix", "vector", "integers"])
def test_a_cut_last_entry_is_an_error_unless_permissive(specifier, kind, caplog):
    write(specifier, SAMPLES[kind], kind)
    Path("a").write_bytes(Path("a").read_bytes()[:-3])
    with refused(f"The key is {list(SAMPLES[kind])[-1]}."):
        list(read_table(specifier, kind))
    assert list(dict(read_table("ark,p:a", kind))) == list(SAMPLES[kind])[:-1]
    assert "left out" in caplog.text


def test_a_gzip_file_without_its_checksum():
    write("ark:a.gz", MATRICES)
    Path("a.gz").write_bytes(Path("a.gz").read_bytes()[:-8])
    with refused("a.gz: cannot be read"):
        list(read_table("ark:a.gz"))
    assert_holds("ark,p:a.gz", MATRICES)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("none.ark:5", "none.ark: No such file"),
        ("a.ark:99999", "has no offset 99999"),
        ("a.ark:6", "a.ark: at byte 6"),
        *[(f"a.ark:5[{r}]", "not a range") for r in ("0:43", "40:41", "3:2", ":,0:5", "", ":,:,:")],
    ],
)
def test_a_bad_script_entry_is_named_or_left_out(location, message):
    write("ark:a.ark", MATRICES)
    Path("a.scp").write_text(f"good a.ark:5\nbad {location}\n")
    with pytest.raises(InputError, match=f"a.scp:2: bad: .*{message}"):
        list(read_table("scp:a.scp"))
    assert list(dict(read_table("scp,p:a.scp"))) == ["good"]
    with open_lookup("scp,p:a.scp") as table:
        assert ("good" in table, "bad" in table) == (True, False)


@pytest.mark.parametrize(
    "specifier",
    ["a.ark", "ark:", "ark,x:a", "ark,scp:a", "scp,ark:a,b", "ark,scp:-,b", "ark,scp:a,a"],
)
def test_bad_specifiers(specifier):
    with refused(specifier):
        write(specifier, {})


@pytest.mark.parametrize("specifier", ["ark:a.ark", "scp:a.scp"])
def test_lookup(specifier):
    write("ark,scp:a.ark,a.scp", MATRICES)
    with open_lookup(specifier) as table:
        for key in reversed(MATRICES):
            table[key][:] = 0
            np.testing.assert_array_equal(table[key], MATRICES[key])
        assert "none" not in table
        with refused(f"{specifier}: has no entry for none."):
            table["none"]


def test_broken_promises_of_order():
    Path("a").write_text("b x\nc y\na z\n")
    with open_lookup("ark,s,cs:a", "token") as table:
        assert table["c"] == "y"
        with refused("b is needed after c"):
            table["b"]
        with refused("a comes after c"):
            table["d"]


def test_memory_does_not_grow_with_the_table():
    keys, matrix = [f"{index:03}" for index in range(200)], np.ones((100, 100), np.float32)
    tracemalloc.start()
    write("ark:a", dict.fromkeys(keys, matrix))
    assert sum(1 for _ in read_table("ark:a")) == len(keys)
    with open_lookup("ark,s,cs:a") as table:
        assert all(key in table and f"{key}x" not in table for key in keys[100:])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20 * matrix.nbytes


def test_writing_to_the_files_that_a_script_names():
    Path("a.scp").write_text("long long.mat\n")
    with refused("does not say where to write één"):
        write("scp:a.scp", MATRICES)
    write("scp,p:a.scp", MATRICES)
    assert_holds("scp:a.scp", {"long": MATRICES["long"]})


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        ("two words", [[1]], "matrix"),
        ("flat", [1], "matrix"),
        ("nan", [[np.nan]], "matrix"),
        ("half", [0.5], "integers"),
    ],
)
def test_a_failure_leaves_the_files_as_they_were(key, value, kind):
    Path("a.ark").write_text("old")
    with refused(f"cannot hold {key}"):
        write("ark,scp:a.ark,a.scp", SAMPLES[kind] | {key: value}, kind, compress=True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.ark": "old"}


def test_a_link_is_followed():
    Path("link").symlink_to("target")
    write("ark:link", MATRICES)
    assert Path("link").is_symlink()
    assert_holds("ark:target", MATRICES)


def test_a_fifo_gets_each_flushed_entry():
    os.mkfifo("fifo")
    end = os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)
    with open_table("ark,t,f:fifo", "integers") as table:
        table.write("a", [1, 2])
        assert os.read(end, 100) == b"a 1 2 \n"
    os.close(end)
    assert Path("fifo").is_fifo()


def test_commands_do_not_run_unless_allowed():
    Path("a.scp").write_text("a touch ran |\n")
    for specifier in ("ark:touch ran |", "scp:touch ran |", "scp:a.scp", "scp,p:a.scp"):
        with refused("--allow-commands"):
            list(read_table(specifier))
    with refused("--allow-commands"):
        write("ark:| touch ran", {})
    assert not Path("ran").exists()


def test_allowed_commands():
    write("ark:| gzip > a.gz", MATRICES, allow_commands=True)
    assert_holds("ark:gunzip -c a.gz |", MATRICES, allow_commands=True)
    Path("a.scp").write_text("a echo '[ 1 2 ]' |[0:0,1:1]\n")
    assert_holds("scp:a.scp", {"a": np.float32([[2]])}, allow_commands=True)
    assert_holds("ark:yes 'a [ 1 ]' | head -1 |", {"a": np.float32([[1]])}, allow_commands=True)


@pytest.mark.parametrize("command", ["exit 3", "(exit 3) | cat", "echo 'a [ 1'; exit 3"])
def test_a_failed_command_is_an_error(command):
    with refused("exit status 3"):
        list(read_table(f"ark:{command} |", allow_commands=True))


def test_a_command_that_fails_after_its_data_is_an_error():
    with refused("exit status 3"):
        write("ark:| cat > a; exit 3", MATRICES, allow_commands=True)
    with refused("exit status 3"), open_lookup("ark:cat a; exit 3 |", allow_commands=True) as table:
        table["long"]


@pytest.mark.parametrize("name", ["a.ark", "a.ark.gz"])
@pytest.mark.parametrize("seed", range(3))
def test_a_script_may_point_anywhere_in_any_order(name, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 30, 3000], 40)
    table = {f"k{n}": rng.normal(size=(rows, 7)).astype("f") for n, rows in enumerate(sizes)}
    write("ark,scp:a.ark,a.scp", table)
    write("ark,scp:b.ark,b.scp", {"other": table["k0"]})
    Path("a.ark.gz").write_bytes(gzip.compress(Path("a.ark").read_bytes(), 1))
    lines = Path("a.scp").read_text().replace("a.ark", name).splitlines()
    lines = [
        *lines[:9],
        *rng.choice(lines, 30),
        *Path("b.scp").read_text().splitlines(),
        *lines[::2],
    ]
    broken = [f"bad {name}:{offset}" for offset in (1, 10**9)]
    Path("mixed.scp").write_text("\n".join([*lines[:5], *broken, *lines[5:]]))
    found = [*read_table("scp,p:mixed.scp")]
    assert [key for key, _ in found] == [line.split()[0] for line in lines]
    for key, matrix in found:
        np.testing.assert_array_equal(matrix, table.get(key, table["k0"]))
        assert matrix.flags.writeable


def test_an_archive_may_grow_while_its_script_is_read():
    table = {"a": MATRICES["long"], "b": np.ones((9000, 4), np.float32)}
    write("ark,scp:a.ark,a.scp", table)
    content = Path("a.ark").read_bytes()
    Path("a.ark").write_bytes(content[:2000])
    entries = read_table("scp:a.scp")
    next(entries)
    with Path("a.ark").open("ab") as file:
        file.write(content[2000:])
    np.testing.assert_array_equal(next(entries)[1], table["b"])


def test_a_command_meets_a_scripts_fault_in_turn():
    write("ark,scp:a.ark,a.scp", {"a": np.ones((1, 2))})
    Path("a.scp").write_text(Path("a.scp").read_text() + "lone\n")
    with protecting_inputs():
        entries = read_table("scp:a.scp")
        assert next(entries)[0] == "a"
        with pytest.raises(InputError, match=r"a\.scp:2: expected 'key file'"):
            next(entries)


@pytest.mark.parametrize("table", ["scp:a.scp", "ark:cat a.ark # scp:a.scp |"])
def test_a_command_never_holds_a_script_in_memory(table):
    write("ark,scp:a.ark,a.scp", {"a": np.ones((1, 2))})
    Path("a.scp").write_text(Path("a.scp").read_text() * 20_000)
    tracemalloc.start()
    try:
        with protecting_inputs(), closing(read_table(table, allow_commands=True)) as entries:
            assert next(entries)[0] == "a"
        # The entries would take 5 MB.
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
