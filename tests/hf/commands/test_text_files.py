"""How the commands read text files."""

import csv
import json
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
        ("a.json", [" [", json.dumps({"t": TEXTS[0]}) + ",", json.dumps({"T": TEXTS[1]}), "]"]),
        ("a.json", [json.dumps(TEXTS)]),
        ("a.csv", ["t", *TEXTS]),
        ("a.tsv", ["t", *TEXTS]),
        ("a.tsv", ["a, b, c\tT", f"1\t{TEXTS[0]}", f"2\t{TEXTS[1]}"]),
        ("a.tsv", ["n\tt", f"1\t{TEXTS[0]}", f"2\t{TEXTS[1]}"]),
    ],
)
def test_every_form_gives_the_same_texts_each_time(tmp_path, name, lines, mark, end):
    file, other = written(tmp_path, name, mark + end.join(lines)), written(tmp_path, "b", "mehr\n")
    texts = TextFiles([file, other], None if name == "a.txt" else "t")
    assert list(texts) == list(texts) == [*TEXTS, "mehr"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("names", ["t", "nt", "tn"])
def test_what_a_csv_writer_wrote_is_read_back(tmp_path, names, name, delimiter, quoting):
    texts = [*TEXTS, '"Ja", sagt er', "zwei\nZeilen,\tein Tab"]
    with open(tmp_path / name, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(
            file, list(names), delimiter=delimiter, quoting=quoting, extrasaction="ignore"
        )
        writer.writeheader()
        writer.writerows({"t": text, "n": 1} for text in texts)
    assert list(TextFiles([tmp_path / name], "t")) == texts


@pytest.mark.parametrize(
    "texts", [['"Ja", sagt er', "gut"], ['"Ja', "nein", 'doch"'], ['"Ja', "so"]]
)
@pytest.mark.parametrize("row", ["{}", "n\t{}", "{}\tn"])
def test_quotation_marks_in_a_bare_tsv_are_text(tmp_path, texts, row):
    file = written(tmp_path, "a.tsv", "\n".join(map(row.format, ["t", *texts])))
    assert list(TextFiles([file], "t")) == texts


def test_pairs_stay_aligned_past_blank_cells(tmp_path):
    pairs = [("eins", "one"), ("zwei", ""), (" ", "three"), ("vier", "four")]
    table = written(tmp_path, "a.tsv", "EN\tde\n" + "".join(f"{b}\t{a}\n" for a, b in pairs))
    array = written(tmp_path, "a.json", json.dumps([{"de": a, "en": b} for a, b in pairs]))
    plain = written(tmp_path, "a.txt", "eins")
    texts = TextFiles([table, array, plain], "de")
    assert list(texts.pairs_in([table, array], "en")) == [pairs[0], pairs[3]] * 2
    with pytest.raises(SliceError, match="txt: plain text has no columns"):
        list(texts.pairs_in([plain], "en"))


@pytest.mark.parametrize("end", ["", "\n"])
def test_running_text_joins_to_the_file(tmp_path, end):
    code = "def f():\n\n    return 1\n  \n\nf()"
    assert "\n".join(TextFiles([written(tmp_path, "a.py", code + end)]).running_text()) == code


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
        ("a.jsonl", '{"t": "gut"}\n{"t": "gu', "t", "line 2 is no JSON"),
        ("a.json", '[{"t": "gut"},', "t", "no JSON array .*line 1"),
        ("a.json", '[{"t": "gut"}, 3]', "t", "item 2 has"),
        ("a.jsonl", '{"t": ["gut"]}', "t", "line 1 has a list"),
        ("a.csv", "", "t", "holds no text"),
        ("a.csv", "t,n\n", "t", "holds no text"),
        ("a.csv", "\nu;n\ngut;1", "t", "line 2 has no column 't'.*'u', 'n'"),
        ("a.csv", "t,t\na,b", "t", "twice"),
        ("a.csv", 'n,t\n1,"a\nb"\n2,gut, danke', "t", "line 4 is not valid CSV .*more cells"),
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
