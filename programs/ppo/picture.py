"""What the policy does in a few evaluation episodes."""

from pathlib import Path

from matplotlib.figure import Figure

from .environment import Episode

MAX_CURVES = 8  # in one panel


def draw(path: Path, title: str, episodes: list[Episode]) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    figure.suptitle(title)
    returns, observations, actions = figure.subplots(1, 3, sharex=True)
    for episode in episodes[1:]:
        returns.plot(episode.rewards.cumsum(), color="silver")
    first = episodes[0]
    returns.plot(first.rewards.cumsum(), color="black", label="the first")
    returns.set(title=f"Return so far, in {len(episodes)} episodes", xlabel="step")
    returns.legend()
    for axes, name, curves in (
        (observations, "Observations", first.observations),
        (actions, "Actions", first.actions),
    ):
        for index, curve in enumerate(curves.T[:MAX_CURVES]):
            axes.plot(curve, label=f"[{index}]", linewidth=1)
        axes.set(title=f"{name} in the first", xlabel="step")
        axes.legend(ncols=2)
    figure.savefig(path, dpi=90)
