import pytest

LAYOUTS = {"1": {"n_devices": 1}, "4": {"n_devices": 4}}


@pytest.fixture(params=LAYOUTS)
def devices(request):
    """Options for a `Loop` on one device and on four."""
    return LAYOUTS[request.param]


@pytest.fixture(params=[*LAYOUTS, "4-per-device"])
def any_layout(request):
    """Those, and options with which each of four devices sees only its own rows."""
    return LAYOUTS.get(request.param, {"n_devices": 4, "parallelism": "per_device"})
