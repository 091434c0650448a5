"""How the commands read text files."""

import tracemalloc

import pytest

from slicenn import SliceError
from slicenn._cli.text_files import TextFiles

TEXTS = ["Grüße, Welt", 'Er sagt "ja"; gut']


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.txt", [TEXTS[0], "", " ", TEXTS[1]]),
        (
            "a.jsonl",
            ['{"t": "Gr\\u00fcße, Welt"}', "", '{"t": null}', r'{"t": "Er sagt \"ja\"; gut"}'],
        ),
        ("a.csv", ["t,n", '"Grüße, Welt",1', "", ",2", '"Er sagt ""ja""; gut",3', ""]),
        ("a.CSV", ["A title", "", "n; t", "1;Grüße, Welt", '2;"Er sagt ""ja""; gut"']),
        ("a.tsv", ["n\tt", f"1\t{TEXTS[0]}", f"2\t{TEXTS[1]}"]),
    ],
)
def test_every_form_gives_the_same_texts_each_time(tmp_path, name, lines, mark, end):
    file, other = written(tmp_path, name, mark + end.join(lines)), written(tmp_path, "b", "mehr\n")
    texts = TextFiles([file, other], None if name == "a.txt" else "t")
    assert list(texts) == list(texts) == [*TEXTS, "mehr"]


def test_one_long_line_is_read_in_parts_between_its_words(tmp_path):
    file = written(tmp_path, "a.txt", "eins zwei drei " * 200_000 + "vier")
    assert "".join(TextFiles([file])) == file.read_text()
    tracemalloc.start()
    words = {word for text in TextFiles([file]) for word in text.split()}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert words == {"eins", "zwei", "drei", "vier"}
    assert peak < file.stat().st_size / 2


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.txt", "\ufeff\n \n", None, "a.txt: it holds no text"),
        ("a.txt", "gut\n\nschön".encode("latin-1"), None, "a.txt: line 3 is not UTF-8"),
        ("a.txt", "gut".encode("utf-16-le"), None, "a.txt: line 1 is not UTF-8"),
        ("a.txt", "t\ngut", "t", "--column is for files that end in"),
        ("a.jsonl", '{"t": "gut"}', None, "line 1 has columns. Give --column .*'t'"),
        ("a.jsonl", '{"t": "gut"}\n{"u": "gut"}', "t", "line 2 has no column 't'.*'u'"),
        ("a.jsonl", '{"t": "gut"}\n{"t": "gu', "t", "line 2 is no JSON object"),
        ("a.jsonl", '{"t": ["gut"]}', "t", "line 1 has a list"),
        ("a.csv", "", "t", "holds no text"),
        ("a.csv", "t,n\n", "t", "holds no text"),
        ("a.csv", "\nu;n\ngut;1", "t", "line 2 has no column 't'.*'u', 'n'"),
        ("a.csv", "t,t\na,b", "t", "twice"),
        ("a.csv", 't\n"a\nb"\ngut, danke', "t", "line 4 is not valid CSV .*more cells"),
        ("a.csv", 't\ngut\n"offen\nmehr', "t", "line 3 is not valid CSV"),
    ],
)
def test_faults_name_the_file_and_line(tmp_path, name, content, column, message):
    with pytest.raises(SliceError, match=message):
        list(TextFiles([written(tmp_path, name, content)], column))


def test_what_is_no_file_is_refused_at_once(tmp_path):
    with pytest.raises(SliceError, match="nope: there is no such file"):
        TextFiles([written(tmp_path, "a", "gut"), tmp_path / "nope"])
    with pytest.raises(SliceError, match="is a folder"):
        TextFiles([tmp_path])
