import json

import pytest

from stackwise.runs.curves import plot_curves

figures = pytest.importorskip("matplotlib.figure")


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """Plots runs that have these losses at steps 1, 101 and so on; returns the range of values."""
    drawn = []
    monkeypatch.setattr(figures.Figure, "savefig", lambda self, *_, **__: drawn.append(self))

    def plot(*runs):
        folders = [tmp_path / str(i) for i in range(len(runs))]
        for folder, losses in zip(folders, runs, strict=True):
            lines = [{"step": 100 * i + 1, "eval/loss": x} for i, x in enumerate(losses)]
            folder.mkdir()
            (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
        plot_curves(folders, tmp_path / "curves.png")
        return drawn[0].axes[0].get_ylim()

    return plot


@pytest.mark.parametrize("first", [500, -500])
def test_step_one_does_not_flatten_a_curve(first, limits):
    low, high = limits([first, 3, None, 2, 1])
    assert low < 1 < 3 < high
    assert (3 - 1) / (high - low) > 0.6


@pytest.mark.parametrize(
    "runs", [[[500]], [[500, 1]], [[500, 1, 1]], [[3.5, 3, 1]], [[3, 2, 1], [500]], [[1, 500, 2]]]
)
def test_all_is_shown_if_step_one_is_needed_or_does_no_harm(runs, limits):
    low, high = limits(*runs)
    assert all(low < x < high for losses in runs for x in losses)


def test_a_run_without_metrics_is_named(limits):
    with pytest.raises(ValueError, match=r"metrics\.jsonl has no metrics yet"):
        limits([])
