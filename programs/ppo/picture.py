"""What the policy does in a few evaluation episodes."""

from pathlib import Path

from matplotlib.figure import Figure

from meshd.programs.kit.files import writing

from .environment import Episode

MAX_CURVES = 8  # in one panel


def draw(path: Path, title: str, episodes: list[Episode]) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    figure.suptitle(title)
    returns, observations, actions = figure.subplots(1, 3, sharex=True)
    worst, *others = sorted(episodes, key=lambda episode: episode.rewards.sum())
    for episode in others:
        returns.plot(episode.rewards.cumsum(), color="silver")
    returns.plot(worst.rewards.cumsum(), color="black", label="the worst")
    returns.set(title=f"Return so far, in {len(episodes)} episodes", xlabel="step")
    returns.legend()
    for axes, name, curves in (
        (observations, "Observations", worst.observations),
        (actions, "Actions", worst.actions),
    ):
        for index, curve in enumerate(curves.T[:MAX_CURVES]):
            axes.plot(curve, label=f"[{index}]", linewidth=1)
        axes.set(title=f"{name} in the worst", xlabel="step")
        axes.legend(ncols=2)
    with writing(path) as file:
        figure.savefig(file, format="png", dpi=90)
