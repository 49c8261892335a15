import numpy as np

import meshd
from meshd.testing import launch


def test_without_train_it_changes_nothing():
    with launch("infer") as (member,):
        member.call(meshd.OP_INIT)
        before = bytes(member.view)
        assert member.call(meshd.OP_TASK) == 0 and bytes(member.view) == before


def test_it_evaluates_what_train_has_learnt(daemon, client):
    client.load("infer")
    client.load("train", n=2, steps=384)
    daemon.status_when("infer", lambda status: status["fields"]["train_step"] == 384)
    assert client.task("infer", 0)["result"] == 64
    y = client.get("infer", "y")["values"].view(np.uint32)[[0, 1, 32, 63]]
    assert y.tolist() == [0xBF407FEE, 0xBF3896E4, 0x3C22CBC9, 0x3F405860]
    status = client.stop("infer")
    assert status["fields"]["runs"] == status["members"][0]["counters"]["runs"] > 0
