"""What the `chain` program must arrive at."""

MODULUS = 2**61 - 1


def chain(size, steps, tasks=(), rounds=2):
    """The hash and each rank's local word. `tasks` are (step, arg), in order."""
    state, own, pending = 0, [0] * size, list(reversed(tasks))
    for step in range(steps + 1):
        while pending and pending[-1][0] == step:
            state = (state * 7 + pending.pop()[1]) % MODULUS
        if step == steps:
            return state, own
        for _ in range(rounds):
            total = sum(state >> rank for rank in range(size))
            state = (state * 1_000_003 + total + step + 1) % MODULUS
        own = [(word * 31 + state + rank) % MODULUS for rank, word in enumerate(own)]


def check_chain(client, name="chain", tasks=(), rounds=2):
    """Compare a group at rest with the reference: arrays, counters and the metric."""
    status = client.status(name)
    size, steps = len(status["members"]), status["step"]
    assert status["state"] in ("stopped", "done"), status
    state, own = chain(size, steps, tasks, rounds)
    for rank, member in enumerate(status["members"]):
        assert client.get(name, "hash", rank)["values"][0] == state
        assert client.get(name, "own", rank)["values"][0] == own[rank]
        counters = member["counters"]
        assert (counters["steps"], counters["links"], counters["inits"]) == (steps, 2 * steps, 1)
    if steps and not tasks:
        assert status["metrics"] == {"low": state % 1000}
