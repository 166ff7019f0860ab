"""Models stated by hand, and the time that each kind of layer takes."""

import pytest

from mrc import MrcError
from mrc.catalog import Catalog
from mrc.pricing.node import Node
from mrc.pricing.step_time import StepTime

OURS = "[models.ours]\nlayers = 4\nhidden = 1024\nheads = 8\nkv_heads = 2\nhead_dim = 128\nvocabulary = 1000\n"
WINDOW, FULL = 'kind = "window", window_tokens = 100', 'kind = "full"'
RECURRENT = 'kind = "recurrent", state_bytes = 5000, parameters = 7'
SPARSE = 'kind = "full", top_k = 100, indexer = { heads = 2, head_dim = 16, key_bytes = 20 }'


@pytest.fixture
def stated(tmp_path):
    def from_text(text, name="ours"):
        (tmp_path / "ours.toml").write_text(text)
        return Catalog(tmp_path / "ours.toml").model(name)

    return from_text


def groups(*pairs):
    return f"groups = [{', '.join(f'{{ layers = {layers}, {keys} }}' for layers, keys in pairs)}]\n"


def test_the_short_keys_and_groups_describe_each_other(stated):
    short = "window_layers = 2\nwindow_tokens = 100\nrecurrent = { layers = 1, state_bytes = 5000, parameters = 7 }"
    flat, listed = stated(OURS + short), stated(OURS + groups((1, RECURRENT), (2, WINDOW), (1, FULL)))
    measures = "cache_groups", "parameters", "flops_per_token", "window_layers", "window_tokens", "recurrent"
    assert [getattr(flat, what) for what in measures] == [getattr(listed, what) for what in measures]
    assert (listed.kv_bytes_per_token, listed.fixed_bytes_per_sequence) == (1024, 2 * 100 * 1024 + 5000)


def test_window_layers_without_a_window_load_with_a_warning(stated):
    model = stated(OURS + "window_layers = 3")
    assert model.kv_bytes_per_token == 1024
    assert "no `window_tokens`" in model.warnings()[0]


def test_sizes_may_be_stated_outright(stated):
    model = stated(OURS + groups((4, FULL + ", kv_values = 50, parameters = 1000")))
    assert (model.kv_bytes_per_token, model.parameters) == (400, 4000 + 2 * 1000 * 1024)


def test_groups_replace_the_layers_of_a_built_in_entry(stated):
    assert stated("[models.gemma-3-27b]\n" + groups((62, FULL)), "gemma-3-27b").reuses_any_block


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (groups((3, FULL)), "`groups` has 3 layers"),
        (groups((4, 'kind = "window"')), "need `window_tokens`"),
        (groups((4, FULL + ", window_tokens = 8")), "full layers have no `window_tokens`"),
        (groups((4, FULL + ", tokens_per_entry = 4")), "tokens_per_entry"),
        (groups((4, 'kind = "ful"')), "Did you mean 'full'"),
        (groups((4, RECURRENT)), "no attention layer"),
        (groups((4, FULL)) + "window_layers = 2", "`window_layers` disagrees"),
    ],
)
def test_groups_that_make_no_sense_are_refused(stated, text, cause):
    with pytest.raises(MrcError, match=cause):
        stated(OURS + text)


@pytest.fixture
def timing(stated):
    return lambda *pairs: StepTime.modelled(Node(stated(OURS + groups(*pairs)), Catalog().gpu("h100"), 1))


def test_a_window_costs_what_full_attention_does_until_it_is_full(timing):
    full, window = timing((4, FULL)), timing((4, WINDOW))
    assert window.prefill_s(80) == pytest.approx(full.prefill_s(80), rel=1e-12)
    assert window.decode_s(80, 3) == pytest.approx(full.decode_s(80, 3), rel=1e-12)
    assert window.decode_s(9000, 3) == pytest.approx(full.decode_s(100, 3), rel=1e-12)
    assert window.marginal_s(10, 10 * 9000, 0) == pytest.approx(full.marginal_s(10, 10 * 100, 0), rel=1e-12)


def test_beyond_its_top_k_sparse_attention_grows_only_by_its_indexer(timing):
    def growth(one):
        return one.decode_s(2000, 1) - one.decode_s(1000, 1), one.marginal_s(1, 2000, 0) - one.marginal_s(1, 1000, 0)

    (full_read_s, full_compute_s), sparse = growth(timing((4, FULL))), growth(timing((4, SPARSE)))
    assert sparse == pytest.approx((full_read_s * 20 / 1024, full_compute_s * 2 * 16 / (8 * 256)))


def test_each_sequence_reads_and_writes_its_recurrent_state(timing):
    hybrid = timing((3, RECURRENT), (1, FULL))
    added_s = hybrid.sequence_s - timing((4, FULL)).sequence_s
    assert added_s == pytest.approx(hybrid.marginal_s(0, 0, 2 * 3 * 5000 / 1024))
