"""A seeded part of the benchmark `equivalence`: each setting on one model of each kind."""

import random

import pytest

from tests import architectures as models

KINDS = (models.DECODERS, models.EXPERTS, models.HYBRIDS, models.ENCODERS, models.ENCODER_DECODERS)
SAMPLE = [random.Random(0).choice(sorted(kind)) for kind in KINDS]


def test_the_whole_list_has_every_kind():
    assert len(models.ARCHITECTURES) >= 25
    assert min(map(len, KINDS)) >= 3


@pytest.mark.parametrize("name", SAMPLE)
def test_each_setting_matches_or_is_unsupported(name):
    outcomes = {setting: models.compare(name, setting) for setting in models.EAGER}
    measured = {setting: each for setting, each in outcomes.items() if not isinstance(each, str)}
    assert len(measured) >= 2
    assert max(measured.values()) < 2e-4, measured


@pytest.mark.parametrize("name", ["doge", "deepseek_v32", "glm_moe_dsa"])
def test_packing_keeps_a_models_own_mask(name):
    assert models.compare(name, "data.batching=pack") < 2e-4


def test_packing_a_hybrid_is_unsupported():
    assert models.compare("qwen3_5_text", "data.batching=pack") == "unsupported"


def test_the_comparison_notices_other_maths():
    assert models.compare("llama", "model.config.rms_norm_eps=1e-4") > 1e-2
