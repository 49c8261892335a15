"""The chip's rules, one neuron and one synapse at a time. It shares no code with `spike`."""


def decayed(x, k):
    return (1 if x > 0 else -1) * (abs(x) * k // 4096)


def traces(network, steps):
    """Each block's current, voltage and spiked, as lists of rows, and the count of overflows."""
    overflows = 0

    def wrap(x, bits):
        nonlocal overflows
        wrapped = (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        overflows += wrapped != x
        return wrapped

    state = {b["name"]: [[0, 0, 0] for _ in range(b["size"])] for b in network["blocks"]}
    rows = {(name, key): [] for name in state for key in ("current", "voltage", "spiked")}
    arriving = []
    for step in range(1, steps + 1):
        spikes = [
            (i["name"], index) for i in network["inputs"] for t, index in i["spikes"] if t == step
        ]
        for block in network["blocks"]:
            name = block["name"]
            for n, (u, v, count) in enumerate(state[name]):
                if step < block["start"]:
                    continue
                if step == block["start"]:
                    v = block["initial_v"]
                threshold, reset = block["threshold"], block["reset"]
                owed = threshold if reset == "subtract_late" and v > threshold else 0
                q = block["bias_u"][n] + sum(
                    c["weights"][index][n]
                    for c in network["connections"]
                    for source, index in arriving
                    if (c["from"], c["to"]) == (source, name)
                )
                u = wrap(decayed(u, 4095 - block["decay_u"]) + wrap(q, 22), 24)
                v = decayed(v, 4096 - block["decay_v"]) + wrap(u + block["bias"][n], 24) - owed
                v = 0 if count > 0 else min(max(v, block["vmin"]), block["vmax"])
                fired = int(v > threshold)
                if reset == "multispike":
                    fired = min(max(v // threshold, 0), 255)
                    overflows += v // threshold > 255
                if fired:
                    v = {"zero": 0, "subtract_late": v}.get(reset, v - fired * threshold)
                    count = block["refractory"]
                    spikes += [(name, n)] * fired
                state[name][n] = [u, v, max(0, count - 1)]
            rows[name, "current"].append([u for u, _, _ in state[name]])
            rows[name, "voltage"].append([v for _, v, _ in state[name]])
            rows[name, "spiked"].append([spikes.count((name, n)) for n in range(block["size"])])
        arriving = spikes
    return rows, overflows
