"""The policy as an ONNX model, from raw observations to actions in the environment's range."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from meshd.programs.kit.weights import Array

from .agent import Agent
from .environment import Environment
from .moments import CLIP

OPSET, IR_VERSION = 13, 7  # old enough for any runtime in use


def save_policy(path: Path, agent: Agent, env: Environment) -> None:
    scale = env.action_range
    steps = [
        ("Sub", ("observations", "mean"), "centred"),
        ("Div", ("centred", "deviation"), "standardised"),
        ("Clip", ("standardised", "-clip", "clip"), agent.actor.source),
        *((type(op).__name__, inputs, output) for op, inputs, output in agent.actor_nodes),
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
    graph = helper.make_graph(
        [helper.make_node(operator, inputs, [output]) for operator, inputs, output in steps],
        "policy",
        [_batch_of("observations", env.observation_size)],
        [_batch_of("actions", env.action_size)],
        [numpy_helper.from_array(np.array(x, np.float32), name) for name, x in constants.items()],
    )
    model = helper.make_model(
        graph,
        producer_name="meshd ppo",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    helper.set_model_props(model, {"env": env.name})
    onnx.save(model, path)


def _batch_of(name: str, width: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])
