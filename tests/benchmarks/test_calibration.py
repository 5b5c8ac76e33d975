import pytest

from benchmarks.calibration import times, verdicts
from benchmarks.calibration.networks import BUILDERS
from engine.frontend.load import load_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: load_model(build(tmp_path_factory.mktemp(name))) for name, build in BUILDERS.items()
    }


def test_matmul_rates_stay_within_the_error_bounds_of_the_points_they_were_fitted_to():
    assert list(times.check_matmuls()) == [True]


def test_a_bert_sized_encoder_is_near_two_published_rates_and_fits_by_its_size(models):
    bounded = [point for point in times.BERT_BASE if point.bounded]
    assert list(times.check_throughput("BERT-base", models["bert_base"], bounded)) == [True] * 2
    assert list(verdicts.check_fits(models["bert_base"])) == [True] * 4


def test_no_verdict_contradicts_a_published_run_and_few_are_at_risk(models):
    assert list(verdicts.check_verdicts(models)) == [True] * 3


def test_the_largest_batches_of_resnet50_are_near_the_published_ones(models):
    assert list(verdicts.check_largest_batches(models["resnet50"])) == [True] * 2


def test_four_ipus_give_a_bert_sized_encoder_several_times_the_rate_of_one(models):
    assert list(times.check_pipeline(models["bert_base"])) == [True]
