"""The policy as an ONNX model, from raw observations to actions in the environment's range."""

from pathlib import Path

from meshd.programs.kit.onnx_file import batch_of, build_onnx, onnx_nodes, save_onnx
from meshd.programs.kit.weights import Array

from .agent import Agent
from .environment import Environment
from .moments import CLIP


def save_policy(path: Path, agent: Agent, env: Environment) -> None:
    scale = env.action_range
    nodes = [
        ("Sub", ("observations", "mean"), "centred"),
        ("Div", ("centred", "deviation"), "standardised"),
        ("Clip", ("standardised", "-clip", "clip"), agent.actor.source),
        *onnx_nodes(agent.actor_nodes),
        ("Clip", (agent.actor.output, "-one", "one"), "clipped"),
        ("Mul", ("clipped", "radius"), "stretched"),
        ("Add", ("stretched", "centre"), "scaled"),
        ("Max", ("scaled", "low"), "floored"),
        ("Min", ("floored", "high"), "actions"),
    ]
    constants: dict[str, Array | int] = {
        "mean": agent.observations.mean,
        "deviation": agent.observations.deviation,
        "-clip": -CLIP,
        "clip": CLIP,
        "-one": -1,
        "one": 1,
        "radius": scale.radius,
        "centre": scale.centre,
        "low": scale.low,
        "high": scale.high,
        **{name: t for name, t in agent.weights.tensors.items() if name.startswith("actor")},
    }
    source = batch_of("observations", [env.observation_size])
    output = batch_of("actions", [env.action_size])
    save_onnx(path, build_onnx("policy", nodes, source, output, constants), {"env": env.name})
