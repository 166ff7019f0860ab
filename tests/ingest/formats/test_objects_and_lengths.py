import lzma
import struct

import pytest

from mrc import MrcError
from tests.ingest.logs import column, read, reused, warned

ACCESSES = [(10, 2**64 - 1, 300, 3), (11, 5, 40, -1), (12, 2**64 - 1, 300, 2**63 - 1)]
EXPECTED = {"time_s": [10, 11, 12], "key": [2**64 - 1, 5, 2**64 - 1], "size_bytes": [300, 40, 300]}
ORACLE = b"".join(struct.pack("<IQIq", *access) for access in ACCESSES)


def lcs(version, stated_count=3):
    magic = struct.pack("<Q", 0x123456789ABCDEF0)
    header = (magic + struct.pack("<Qqq", version, 1, stated_count)).ljust(8184, b"\0") + magic
    word = 7 << 8 | 1
    if version == 1:
        return header + ORACLE
    if version == 2:
        return header + b"".join(struct.pack("<IQIIq", *access[:3], word, access[3]) for access in ACCESSES)
    features = bytes(4 << version - 4) if version > 3 else b""
    return header + b"".join(struct.pack("<IQqIIq", *access[:3], word, 60, access[3]) + features for access in ACCESSES)


def test_oracle_general_is_told_by_content(write):
    trace = read(write(ORACLE))
    assert (trace.provenance.format, trace.table.to_pydict()) == ("oracleGeneral", EXPECTED)


@pytest.mark.parametrize("version", range(1, 9))
def test_lcs(write, version):
    assert read(write(lcs(version))).table.to_pydict() == EXPECTED | ({"tenant": ["7"] * 3} if version > 1 else {})


def test_cache2k_keys_are_signed_and_big_endian(write):
    keys = [-(2**31), 7, 2**30, 7]
    assert column(read(write(lzma.compress(struct.pack(">4i", *keys)), "orm.trace.xz")), "key") == keys


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ORACLE[:-5], "record 3: the file is truncated"),
        (struct.pack(">4i", 1, 2, 1, 3)[:-1], "record 4: the file is truncated"),
        (lcs(2, stated_count=4), "3 of 4 records"),
        (lcs(2)[:5000], "header is truncated"),
        (lcs(9), "version 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_binary_traces(write, data, message):
    with pytest.raises(MrcError, match=message):
        read(write(data))


def test_twitter_sizes_a_miss_by_the_value_stored_after_it(write):
    trace = read(write("0,key-a,5,0,11,get,0\n1,key-a,5,100,11,set,60\n1,user,4,0,12,get,0\n2,key-a,5,100,12,gets,0\n"))
    assert trace.provenance.format == "twitter"
    assert (column(trace, "size_bytes"), column(trace, "time_s")) == ([105, 105, 4, 105], [0, 1, 1, 2])
    assert warned(trace, "count as accesses like reads: 1")


def test_meta_rows_stand_for_op_count_accesses(write):
    old = read(write("key,op,size,op_count,key_size\n8,GET,0,1,20\n8,SET,100,1,20\n9,GET,50,3,10\n"))
    assert old.table.to_pydict() == {"key": [8, 8, 9, 9, 9], "size_bytes": [120, 120, 60, 60, 60]}
    new = read(
        write("op_time,key,key_size,op,op_count,size,cache_hits,ttl,usecase,sub_usecase\n7,ab,2,GET,2,9,1,0,3,4\n")
    )
    assert new.table.to_pydict() == {"time_s": [7, 7], "key": ["ab"] * 2, "size_bytes": [11, 11], "tenant": ["3"] * 2}
    cdn = read(
        write("timestamp,cacheKey,OpType,objectSize,responseSize\n1678863599000,k,1,-1,5\n1678863600000,k,1,900,5\n")
    )
    assert cdn.table.to_pydict() == {"time_s": [1678863599, 1678863600], "key": ["k"] * 2, "size_bytes": [900, 900]}


def test_routes_have_a_step_per_layer_of_a_prefill_or_of_a_decoded_token(write):
    preamble = "# route_trace v1\n# n_layer=2 n_expert=8\n# layer=0 expert_bytes=100\n# layer=1 expert_bytes=70\n"
    rows = "turn,phase,step,layer,slot,expert\n0,0,0,0,0,3\n0,0,1,0,0,4\n0,0,0,1,0,3\n0,1,2,1,0,3\n0,1,3,1,0,5\n"
    trace = read(write(preamble + rows))
    assert (column(trace, "step"), column(trace, "key")) == ([0, 0, 1, 2, 3], [3, 4, 65539, 65539, 65541])
    assert (column(trace, "size_bytes"), column(trace, "phase")[2:4]) == ([100, 100, 70, 70, 70], ["prefill", "decode"])
    with pytest.raises(MrcError, match="line 11: expert '8' is out of range: it is above 7"):
        read(write(preamble + rows + "0,1,4,0,0,8\n"))
    with pytest.raises(MrcError, match="expert_bytes"):
        read(write(rows))


def test_azure_shows_no_sharing_and_says_so(write):
    trace = read(write("TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.6805900,374,44\r\n"))
    assert trace.table.to_pydict() == {
        "time_s": [1700158546.68059],
        "input_tokens": [374],
        "output_tokens": [44],
        "path": [[]],
    }
    assert warned(trace, "no hit rate can be known")
    assert warned(trace, "mrc synth")


def test_burstgpt_sessions_imply_sharing(write):
    turns = [
        ("a", "x", 100, 20),
        ("b", "x", 500, 1),
        ("a", "x", 130, 50),
        ("a", "x", 140, 5),
        ("a", "x", 60, 5),
        ("a", "y", 900, 5),
        ("", "x", 900, 5),
    ]
    header = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    rows = (
        f"{at},{session},1,{model},{prompt},{reply},0,API log\n"
        for at, (session, model, prompt, reply) in enumerate(turns)
    )
    trace = read(write(header + "".join(rows)))
    assert (trace.provenance.format, trace.provenance.estimated) == ("burstgpt", True)
    assert reused(trace) == [0, 0, 120, 130, 0, 0, 0]
    assert set(column(trace, "class")) == {"API log"}


@pytest.mark.parametrize("version", [1, 2])
def test_vscsi(write, version):
    def record(time_s, key, size, _):
        sizes, command = struct.pack("<III", 9, size, 1), struct.pack("<HH", 0x28, version << 8)
        place = struct.pack("<QQ", key, time_s * 10**6)
        return sizes + command + place if version == 1 else command + sizes + place + bytes(8)

    trace = read(write(b"".join(record(*access) for access in ACCESSES)))
    assert (trace.provenance.format, trace.table.to_pydict()) == ("vscsi", EXPECTED)


@pytest.mark.parametrize("sessions", [("NULL", "NULL"), ("a", "b")])
def test_sessions_that_are_null_or_never_repeat_show_no_sharing(write, sessions):
    trace = read(write("session_id,input_tokens\n{},100\n{},200\n".format(*sessions)))
    assert reused(trace) == [0, 0]
    assert warned(trace, "no hit rate can be known")
