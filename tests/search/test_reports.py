"""Reported bugs that each need another part of the search. `score.py` runs whole sets."""

import pytest
from reported import bugs_in, is_as_described
from score import failing, judged

NEEDS = {
    ("first", "first_block_of_logits_masked"): "values=masked",
    ("first", "tile_spans_scale_groups"): "group_size=",
    ("first", "backward_assumes_a_matrix"): "ndim=more",
    ("second", "prefill_finite_sentinel"): "values=lowest",
    ("second", "permute_dropped_routes_first"): "values=some-1",
    ("second", "ssm_scan_groups_tiled"): "=half",
    ("second", "avg_pool_channels_last_padding"): "layout=channels_last",
    ("second", "layer_norm_one_pass_variance"): "values=far_off",
    ("second", "matvec_sliced_column"): "layout=sliced",
    ("third", "draft_token_indices"): "values=long",
    ("third", "router_special_case"): "=128,topk=8",
    ("third", "three_bit_unpacking"): "bits=3",
    ("third", "softplus_high_threshold"): "values=large",
    ("fourth", "block_gemm_scale_step"): "group_k=256",
    ("fourth", "chunk_state_ends_in_padding"): "values=some-1",
    ("fourth", "recovered_token_zero_noise"): "values=some_zeros",
    ("fourth", "top_k_dominant_token"): "values=peaked",
    ("fifth", "pages_of_one_token"): "kv_cache.shape[1]=2",
    ("fifth", "log_sum_exp_without_head_stride"): "k.shape[2]=2",
    ("fifth", "mean_over_masked_tokens"): "loss_mask=given",
    ("sixth", "partial_rope_uses_head_width"): "rotary_dim=32",
    ("sixth", "channelwise_group_size_steps_backwards"): "group_size=-1",
    ("seventh", "rotary_shuffles_within_a_warp"): "rotary_dim=",
    ("eighth", "partial_rotary"): "width=half",
    ("ninth", "ctc_empty_target"): "values=empty",
}


@pytest.mark.slow
@pytest.mark.parametrize(("group", "name"), NEEDS)
def test_the_search_finds_what_the_bug_needs_and_its_fix_passes_there(group, name):
    bug = bugs_in(f"{group}_reports")[name]
    assert is_as_described(bug)
    reference, faulty, fixed, example, _ = bug.parts()
    cases = [x for x in failing(judged(faulty, reference, example)[0]) if NEEDS[group, name] in x]
    assert cases
    assert not failing(judged(fixed, reference, example, vary=cases[0])[0])
