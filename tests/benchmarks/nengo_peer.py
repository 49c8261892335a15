"""Runs a network in nengo-loihi's emulator: `python nengo_peer.py NETWORK.json STEPS`."""

import json
import sys
import time
import warnings

import numpy as np
import scipy.sparse


def build(network):
    from nengo_loihi.block import Axon, LoihiBlock, Synapse
    from nengo_loihi.builder import Model
    from nengo_loihi.probe import LoihiProbe

    model, blocks = Model(), {}
    for given in network["blocks"]:
        block = blocks[given["name"]] = LoihiBlock(given["size"])
        neurons = block.compartment
        names = {"decay_u": "decay_u", "decay_v": "decay_v", "vth": "threshold", "bias": "bias"}
        for theirs, ours in (names | {"refract_delay": "refractory"}).items():
            setattr(neurons, theirs, np.broadcast_to(given[ours], given["size"]).astype(np.int32))
        neurons.dtype, neurons.vmin, neurons.vmax = np.int32, 0, 2**23 - 1
        neurons.scale_u = neurons.scale_v = False
        model.add_block(block)
    for given in network["connections"]:
        source, target = blocks[given["from"]], blocks[given["to"]]
        synapse, axon = Synapse(source.n_neurons), Axon(source.n_neurons)
        entries = given["weights"], (given["sources"], given["targets"])
        shape = source.n_neurons, target.n_neurons
        synapse.set_weights(scipy.sparse.csr_matrix(entries, shape, np.float32))
        synapse.weights = [weights.astype(np.int32) for weights in synapse.weights]
        target.add_synapse(synapse)
        axon.target = synapse
        source.add_axon(axon)
    for given in network["probes"]:
        model.add_probe(LoihiProbe(target=blocks[given["block"]], key=given["key"]))
    return model


def main(path, steps):
    from nengo_loihi.emulator import EmulatorInterface

    with open(path) as file:
        model = build(json.load(file))
    spikes = 0
    with EmulatorInterface(model) as emulator:
        began = time.perf_counter()
        for _ in range(steps):
            emulator.step()
            spikes += int(np.count_nonzero(emulator.compartment.spiked))
        print(json.dumps({"rate": steps / (time.perf_counter() - began), "spikes": spikes}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # of nengo's version
    main(sys.argv[1], int(sys.argv[2]))
