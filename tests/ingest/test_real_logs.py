from tests.ingest.logs import read, reused, warned


def test_weka_archive_has_the_published_ceiling(shared):
    trace = read(shared / "data/weka")
    assert (len(trace), trace.hash_block_tokens) == (49_334, 64)
    assert trace.numbers("input_tokens", int).sum() == 6_037_445_403
    assert sum(reused(trace)) == 5_814_827_904
    assert warned(trace, "--concurrency")
