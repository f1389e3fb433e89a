"""Quotas, which Alibaba Cloud counts in GPUs."""

import pytest

from gpulaunch.clouds.rented.service import QUOTA, Refusal


@pytest.fixture
def limits(ecs):
    return ecs.places[ecs.region].gpu_quotas


@pytest.mark.parametrize(
    ("type", "spot", "id"),
    [
        ("ecs.gn7e-c16g1.32xlarge", True, "q_ecs_gn7e_spot_g"),
        ("ecs.ebmgn8is.32xlarge", False, "q_ecs_gn8i_postpay_g"),
    ],
)
def test_a_quota_below_the_order_is_named_before_anything_is_made(
    ecs, limits, rent, type, spot, id
):
    limits[id] = 8
    with pytest.raises(Refusal, match=f"(?s)need 16 GPUs.*{id} in cn-beijing allows 8") as refusal:
        rent(2, type, spot=spot)
    assert refusal.value.kind == QUOTA and not ecs.places[ecs.region].vpcs
    assert rent(1, type, spot=spot) and rent(2, type, spot=not spot)


def test_whether_a_quota_is_used_up_is_for_the_launch_to_say(ecs, limits, rent):
    """The figure in use may still count the machine that is being replaced."""
    limits["q_ecs_gn7i_spot_g"] = 3
    rent(2, spot=True)
    with pytest.raises(Refusal, match=r"(?s)ElasticQuota.*need 2 GPUs.*allows 3, with 2 in use"):
        rent(2, spot=True)


@pytest.mark.parametrize("trouble", ["denied", "internal"])
def test_a_quota_that_cannot_be_read_stops_nothing_and_is_still_named(ecs, limits, rent, trouble):
    ecs.fail("ListProductQuotas", trouble, None)
    limits["q_ecs_gn7i_postpay_g"] = 1
    assert rent()
    assert len(ecs.called("ListProductQuotas")) == 1
    with pytest.raises(Refusal, match=r"(?s)need 2 GPUs.*q_ecs_gn7i_postpay_g") as refusal:
        rent(2)
    assert refusal.value.kind == QUOTA


def test_the_accounts_vcpu_figure_does_not_stop_gpu_machines(ecs, rent):
    ecs.shown_cpu_quota = 4
    assert rent(2)


def test_doctor_checks_the_gpu_quota_and_the_registration(ecs, limits, service, order):
    def failures(**where):
        findings = service.diagnose(order(16, ecs.large, spot=True, **where))
        return "\n".join(f"{each.subject}: {each.text}" for each in findings if each.ok is False)

    ecs.shown_cpu_quota = 4
    assert not failures()
    limits["q_ecs_gn7e_spot_g"], ecs.real_name = 0, "none"
    shown = failures()
    assert "128 GPUs" in shown and "q_ecs_gn7e_spot_g" in shown and "real-name" in shown
    assert not failures(zone="ap-southeast-1a")
