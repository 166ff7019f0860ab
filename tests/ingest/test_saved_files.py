"""A file as people save it gives the clean file's trace, or a message that names the cause."""

import json
import random

import pytest

from mrc import MrcError
from mrc.files import read_toml
from tests.ingest.logs import codes, column, hashed, jsonl, read, reused, warned

RECORDS = [hashed(0, [1, 2, 3]), hashed(1500, [1, 2, 4, 5]), hashed(3000, [1, 6])]
LINES = jsonl(RECORDS)
ANY_TEXT = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no last line end": str.rstrip,
    "title": lambda text: "Export of March, by key\n\n" + text,
    "comments": lambda text: "# made by a script\n" + text + "# end\n",
    "colours": lambda text: "".join(f"\x1b[1;36m{line}\x1b[0m\n" for line in text.splitlines()),
}
JSON_FORMS = {
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "fenced array": f"// exported today\n```json\n{json.dumps(RECORDS, indent=2)}\n```\n",
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "envelope": json.dumps({"count": 3, "data": RECORDS}),
    "log prefixes": "started\n" + "".join(f"[2026-03-04 10:15:02] INFO {line}\nidle\n" for line in LINES.splitlines()),
    "logfmt": "".join(f'level=info msg="a request" payload={line}\n' for line in LINES.splitlines()),
    "docker": jsonl(
        {"log": part, "stream": "stdout", "time": "2026-03-04T10:15:02Z"}
        for line in ("started\n", *LINES.splitlines(keepends=True))
        for part in (line[:5], line[5:])
    ),
    "kubernetes": "".join(
        f"2026-03-04T10:15:02Z stdout P {line[:30]}\n2026-03-04T10:15:02Z stdout F {line[30:]}\n"
        for line in LINES.splitlines()
    ),
    "a message beside the fields": jsonl(record | {"message": '{"a": 1}'} for record in RECORDS),
    "unsorted": jsonl(RECORDS[::-1]),
    "strings": jsonl({name: str(value) for name, value in record.items()} for record in RECORDS),
    "quoted ids": jsonl(record | {"hash_ids": [f"{n:04}" for n in record["hash_ids"]]} for record in RECORDS),
    "floats": LINES.replace("1124", "1.124e3").replace("7,", "7.0,").replace("[1,", "[1.0,"),
    "other names": LINES.replace("input_length", "Input Length").replace("hash_ids", "hashIds"),
    "nan in another field": LINES.replace("{", '{"score": NaN, '),
    "csv": 'time,input_length,output_length,hash_ids\n0,1124,7,"[1, 2, 3]"\n1500,1636,7,1 2 4 5\n3000,612,7,"1,6"\n',
}
TABLE = "time,key,size\n0.5,10,1200\n1.25,21,30\n1002,10,1200\n"
TABLE_FORMS = {
    "semicolons and decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "thousands dots": "time;key;size\n0,5;10;1.200\n1,25;21;30\n1.002;10;1.200\n",
    "thousands commas": TABLE.replace("1200", '"1,200"'),
    "thousands spaces": TABLE.replace("1200", "1\u202f200"),
    "tabs": TABLE.replace(",", "\t"),
    "pipes": TABLE.replace(",", "|"),
    "aligned": "time   key  size\n0.5    10   1200\n1.25   21     30\n1002   10   1200\n",
    "padded": TABLE.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in TABLE.splitlines()),
    "header spelling": TABLE.replace("time,key,size", " Time (s),Object ID,SIZE_BYTES"),
    "commented header": "# " + TABLE,
    "padded title and empty rows": "sep=,\nKey report,,\n,,\n" + TABLE + ",,\n",
    "totals": TABLE + "Total,,2430\n",
    "repeated header": TABLE.replace("1002", "time,key,size\n1002"),
    "trailing delimiters": TABLE.replace("\n", ",\n"),
    "id and a remark": TABLE.replace("key", "id").replace("\n", ",remark\n"),
    "index column": ",time,key,size\n0,0.5,10,1200\n1,1.25,21,30\n2,1002,10,1200\n",
    "zero-padded keys": TABLE.replace(",10,", ",0010,").replace(",21,", ",0021,"),
    "float keys": TABLE.replace(",10,", ",10.0,").replace(",21,", ",21.0,"),
    "exponents": TABLE.replace("1200", "1.2e3"),
    "a note over two lines": 'time,key,size,note\n0.5,10,1200,"a\nb"\n1.25,21,30,5" disk\n1002,10,1200,\n',
    "windows-1252": "time,key,size,note\n0.5,10,1200,é\n1.25,21,30,\n1002,10,1200,\n".encode("cp1252"),
    "json": jsonl({"time": t, "key": k, "size": s} for t, k, s in [(0.5, 10, 1200), (1.25, 21, 30), (1002, 10, 1200)]),
}


@pytest.mark.parametrize(
    "data", [*(save(LINES) for save in ANY_TEXT.values()), *JSON_FORMS.values()], ids=[*ANY_TEXT, *JSON_FORMS]
)
def test_requests(write, data):
    trace = read(write(data))
    assert (column(trace, "time_s"), column(trace, "input_tokens")) == ([0, 1.5, 3], [1124, 1636, 612])
    assert (reused(trace), column(trace, "output_tokens")) == ([0, 1024, 512], [7] * 3)


@pytest.mark.parametrize(
    "data", [*(save(TABLE) for save in ANY_TEXT.values()), *TABLE_FORMS.values()], ids=[*ANY_TEXT, *TABLE_FORMS]
)
def test_tables(write, data):
    expected = {"time_s": [0.5, 1.25, 1002], "key": [10, 21, 10], "size_bytes": [1200, 30, 1200]}
    assert read(write(data)).table.to_pydict() == expected


@pytest.mark.parametrize(
    "spelled",
    [
        "2026-03-14T22:15:02.5Z",
        "2026-03-14 22:15:02.5000000",
        "2026-03-15T03:45:02.5+05:30",
        "2026-03-14 14:15:02.5 -0800",
        "2026-03-14 22:15:02,500",
        "2026/03/14 22:15:02.5 UTC",
        "14/03/2026 22:15:02.5",
        "14.3.26 22:15:02.5",
        "3/14/2026 10:15:02.5 PM",
        "14/Mar/2026:22:15:02.5 +0000",
        "Sat, 14 Mar 2026 22:15:02.5 GMT",
        "Sat Mar 14 22:15:02.5 2026",
        "March 14, 2026 10:15:02.5pm",
        "1773526502.5",
        "1773526502500",
        "1773526502500000",
        "1773526502500000000",
    ],
)
def test_time_spellings(write, spelled):
    assert column(read(write(f'time,key\n"{spelled}",a\n')), "time_s") == [pytest.approx(1773526502.5, abs=1e-6)]


def test_a_date_and_a_time_in_two_columns(write):
    assert column(read(write("Date,Time,Key\n2026-03-14,22:15:02,a\n")), "time_s") == [1773526502]


def test_time_units(write):
    assert column(read(write("time_ms,key\n1500,a\n")), "time_s") == [1.5]
    assert column(read(write("time,key\n1500,a\n"), time_unit="us"), "time_s") == [0.0015]
    assert column(read(write("time,key\n46000.5,a\n"), time_unit="d"), "time_s") == [46000.5 * 86400]
    assert warned(read(write("time,key\n1500,a\n")), "--time-unit")


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("mrc.ingest.files.text.HEAD_BYTES", 4096)


def test_day_and_month_are_never_guessed(write, small_batches):
    text = "time,key\n01/02/2026 00:00,a\n02/02/2026 00:00,a\n"
    with pytest.raises(MrcError, match=r"line 2: .*01/02/2026.*--date-order"):
        read(write(text))
    for order, days in (("dmy", 1), ("mdy", 31)):
        first, second = column(read(write(text), date_order=order), "time_s")
        assert second - first == days * 86400
    # The one date that decides comes batches later.
    times = column(read(write(text + "03/02/2026 00:00,a\n" * 500 + "13/02/2026 00:00,a\n")), "time_s")
    assert times[-1] - times[0] == 12 * 86400


def test_a_decimal_comma_is_never_guessed(write):
    path = write('time,key\n"1,234",a\n')
    with pytest.raises(MrcError, match=r"line 2: time '1,234'.*--decimal"):
        read(path)
    assert [column(read(path, decimal=mark), "time_s") for mark in ",."] == [[1.234], [1234]]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ('{"timestamp": 1, "input_le', "not valid JSON"),
        ("Traceback (most recent call last):", "not valid JSON"),
        ("[1, 2]", "is not a JSON object"),
        ({"hash_ids": None}, "hash_ids is missing"),
        ({"hash_ids": [1, 2.5]}, "must be a list of whole numbers or strings, but has '2.5]'"),
        ({"input_length": None}, "input_length is missing"),
        ({"input_length": -3}, "input_length '-3' is negative"),
        ({"input_length": 6.5}, "is not a whole number"),
        ({"input_length": 10**400}, "is not a number"),
        ({"input_length": 2**31}, "is above"),
        ({"output_length": "many"}, "output_length 'many' is not a number"),
        ({"output_length": True}, "is not a number"),
        ({"timestamp": None}, "timestamp is missing"),
        ({"timestamp": "soon"}, "timestamp 'soon' is not a number"),
    ],
)
def test_a_broken_record_stops_the_run_or_is_counted(write, broken, cause):
    line = broken if isinstance(broken, str) else json.dumps(hashed(9, [7, 7]) | broken)
    path = write(f"{jsonl(RECORDS[:2])}\n{line}\n{jsonl(RECORDS[2:])}")
    with pytest.raises(MrcError) as raised:
        read(path)
    assert str(raised.value).startswith(f"{path}, line 4: ")
    assert cause in str(raised.value)
    trace = read(path, skip_bad=True)
    assert reused(trace) == [0, 1024, 512]
    assert trace.provenance.warnings == (f"Broken records skipped: 1 (first: {path}, line 4).",)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("5,a", "2 cells where 3"),
        ("5,a,1,2", "4 cells where 3"),
        ("5,,1", "key is missing"),
        ("5,a,", "size is missing"),
        ("5,a,big", "size 'big' is not a number"),
        ("5,1.23457E+18,1", "rounded by a spreadsheet"),
        ("inf,a,1", "time 'inf' is not a number"),
        ('5,"a,1', "a quote is opened and never closed"),
    ],
)
def test_a_broken_row_is_named_by_its_line_in_a_later_batch(write, small_batches, row, cause):
    path = write("time,key,size\n\n" + "1,some-long-key-0123456789,1\n" * 400 + f"{row}\n6,b,1\n")
    with pytest.raises(MrcError, match=f"line 403: .*{cause}"):
        read(path)


def test_excel_clock_times_without_a_date_are_refused(write):
    with pytest.raises(MrcError, match=r"line 2: TIMESTAMP '15:46.7' is not a date and time"):
        read(write("TIMESTAMP,ContextTokens,GeneratedTokens\n15:46.7,374,44\n"))


def test_a_cut_last_line_is_skipped_but_a_whole_bad_one_is_not(write):
    trace = read(write(LINES + LINES[:50]))
    assert len(trace) == 3
    assert warned(trace, "line 4: the last line is cut off")
    with pytest.raises(MrcError, match=r"line 4: .* is negative"):
        read(write(LINES + json.dumps(hashed(9, [1], tokens=-1))))


def test_keys_that_are_not_plain_integers(write):
    assert column(read(write(f"{2**64 - 1}\n1\n")), "key") == [2**64 - 1, 1]
    assert column(read(write(f"{2**64}\n-1\n")), "key") == [str(2**64), "-1"]
    assert column(read(write("key\nNA\nnull\n=cmd()\n")), "key") == ["NA", "null", "=cmd()"]
    assert column(read(write("a b\nc,d\n"), format="keys"), "key") == ["a b", "c,d"]
    assert column(read(write("5 \n6 \n")), "key") == [5, 6]
    trace = read(write("007\n7\n"))
    assert column(trace, "key") == ["007", "7"]
    assert warned(trace, "007 and 7")


def test_columns_by_name_position_or_path(write):
    assert column(read(write("URL,Status\n/a,200\n/b,404\n"), column=["key=url"]), "key") == ["/a", "/b"]
    assert column(read(write("9,x,5\n"), column="key=2,size=3"), "size_bytes") == [5]
    assert column(read(write('{"http": {"path": "/a"}, "prompt": "x"}\n'), column="key=http.path"), "key") == ["/a"]


# Inputs that a widely used simulator misreads.
KEYS = random.Random(0).choices(range(8, 400), k=1000)
ROWS = "".join(f"{at},{key},100\n" for at, key in enumerate(KEYS))
FAULT_TABLE = {
    "quoted fields": "time,id,size\n" + "".join(f'"{at}","{key}","100"\n' for at, key in enumerate(KEYS)),
    "bom before an id": "\ufeff" + "".join(f"{key}\n" for key in KEYS),
    "undeclared semicolons": ("time,id,size\n" + ROWS).replace(",", ";"),
    "cut inside the size": "time,id,size\n" + ROWS + "1000,999,1",
    "cut before the id": "time,id,size\n" + ROWS + "1000,",
    "100 blank lines": "time,id,size\n" + ROWS.replace("\n", "\n\n", 100),
    "string ids": "time,id,size\n" + "".join(f"{at},k{key},100\n" for at, key in enumerate(KEYS)),
    "zero-padded ids": "time,id,size\n" + "".join(f"{at},{key:06},100\n" for at, key in enumerate(KEYS)),
    "size as 1e2": "time,id,size\n" + ROWS.replace(",100\n", ",1e2\n"),
}


@pytest.mark.parametrize("name", FAULT_TABLE)
def test_fault_table(write, name):
    trace = read(write(FAULT_TABLE[name]))
    assert [int(str(key).lstrip("k")) for key in column(trace, "key")] == KEYS
    assert name == "bom before an id" or column(trace, "size_bytes") == [100] * 1000
    assert warned(trace, "cut off") == name.startswith("cut")


def test_a_table_without_a_header_needs_its_columns_named(write):
    with pytest.raises(MrcError, match="--column key=2"):
        read(write(ROWS))
    assert column(read(write(ROWS), column="key=2"), "key") == KEYS


def test_a_size_cut_to_the_start_of_the_earlier_one(write):
    trace = read(write("key,size\na,4096\nb,5\na,40"))
    assert column(trace, "key") == ["a", "b"]
    assert warned(trace, "line 4: the last line is cut off")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_one_column_behind_a_data_frames_index(write, delimiter):
    assert column(read(write(",key\n0,7\n1,8\n2,7\n".replace(",", delimiter))), "key") == [7, 8, 7]


def test_only_a_last_row_holds_totals(write):
    trace = read(write("key,size\nTotal,5\na,5\nTotal,10"))
    assert column(trace, "key") == ["Total", "a"]
    assert warned(trace, "line 4: the last row was taken to hold totals")


def test_thousands_dots_in_a_time_are_never_guessed(write):
    path = write("time;key\n950;a\n1.205;b\n")
    with pytest.raises(MrcError, match=r"line 3: .*--decimal"):
        read(path)
    assert column(read(path, decimal=","), "time_s") == [950, 1205]
    assert column(read(write("time;key\n1.205;a\n2.000;b\n")), "time_s") == [1.205, 2]


def test_a_spreadsheet_error_is_no_comment(write):
    with pytest.raises(MrcError, match="line 1"):
        read(write("#DIV/0!,a\n2,b\n3,a\n"), column=["time=1", "key=2"])


def test_a_log_prefix_gives_the_time_that_a_record_lacks(write):
    text = "".join(f'2026-03-04 10:15:0{second},500 INFO {{"prompt": "hello"}}\n' for second in (2, 5))
    assert column(read(write(text)), "time_s") == [1772619302.5, 1772619305.5]


@pytest.mark.parametrize(
    ("name", "time", "time_s", "unit"),
    [
        ("arrival_time", 1.5, 1.5, "seconds"),
        ("ts", 1500, 1.5, "milliseconds"),
        ("timestamp", 1.5, 0.0015, "milliseconds"),
    ],
)
def test_hashes_on_a_clock_other_than_mooncakes(write, name, time, time_s, unit):
    trace = read(write(jsonl([{name: time, "input_length": 1024, "hash_ids": [1, 2]}])))
    assert column(trace, "time_s") == [time_s]
    assert warned(trace, f"taken to be {unit}")


def test_labels_that_stand_for_nothing_or_differ_only_in_encoding(write):
    adapters = [None, "None", "\\N", "caf\u00e9", "cafe\u0301 "]
    assert reused(read(write(jsonl(hashed(0, [1, 2], lora=name) for name in adapters)))) == [0, 612, 612, 0, 612]


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_logs_and_settings_are_decoded_alike(write, encoding):
    names = ["São Paulo", "€5", "Zürich"]
    trace = read(write("\n".join(["key", *names, ""]).encode(encoding)))
    assert column(trace, "key") == names
    assert codes(trace) == ["not-utf8"] * (encoding == "cp1252")
    assert read_toml(write(f"names = {names}\r\n".encode(encoding))) == {"names": names}


@pytest.mark.parametrize("key", ["é", "ÿ", "½±", "Виги", "Ã©", "charset=latin-1 é"])
@pytest.mark.parametrize("rows", [2, 3, 40])
def test_valid_utf8_is_never_taken_for_another_encoding(write, key, rows):
    assert column(read(write(f"{key}\n" * rows), format="keys"), "key") == [key] * rows


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_long_ascii_start_does_not_decide_the_encoding(write, encoding):
    text = "key\n" + f"{'a' * 999}\n" * 1100 + "café\ncafè\n"
    assert column(read(write(text.encode(encoding))), "key")[-2:] == ["café", "cafè"]


def test_only_the_record_with_a_stray_byte_is_read_as_windows_1252(write):
    trace = read(write(b'[{"key": "caf\xc3\xa9"},\n{"key": "caf\xe9"}]'))
    assert (column(trace, "key"), codes(trace)) == (["café", "café"], ["not-utf8"])


def test_a_log_cut_inside_a_character_keeps_its_whole_lines(write):
    trace = read(write('{"key": "é"}\n{"key": "é'.encode()[:-1]))
    assert column(trace, "key") == ["é"]
    assert "last-line-cut" in codes(trace)


def test_a_wide_character_across_the_end_of_the_sample(write):
    keys = ["a" * 40, *["\U0001f600" * 50] * 99]
    for padding in ("", "a"):
        assert column(read(write("\n".join([padding + keys[0], *keys, ""]).encode("utf-16"))), "key")[1:] == keys
