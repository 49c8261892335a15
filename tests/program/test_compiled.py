import json

import numpy as np
import pytest

import meshd
from meshd.mailbox.gauges import Gauges, control_bytes
from meshd.program.curves import Curves
from meshd.testing import launch, simulate
from support.daemons import cli, digests, kill, pids, run_json, until


@pytest.fixture
def write_c(tmp_path):
    def write(source, manifest=""):
        (folder := tmp_path / "it").mkdir(exist_ok=True)
        (folder / "program.toml").write_text(f'name = "it"\n{manifest}')
        (folder / "program.c").write_text(f"#include <meshd.h>\n{source}")
        return folder

    return write


@pytest.mark.slow
def test_train_c_has_the_bits_and_the_curve_of_train_through_chaos_and_the_simulator(tmp_path):
    expected = run_json("train", "-n3", "--steps=3000", "--out", tmp_path / "py")
    got = run_json("train-c", "-n3", "--steps=3000", "--chaos=1", "--out", tmp_path / "c")
    assert got["recoveries"] and digests(got) == digests(expected)
    assert (tmp_path / "c/metrics.csv").read_text() == (tmp_path / "py/metrics.csv").read_text()
    assert (
        simulate("train-c", 3, steps=40, seeds=30).digest
        == simulate("train", 3, steps=40, seeds=1).digest
    )


def test_a_late_member_parks_a_compiled_step_which_then_goes_on(link):
    with launch("train-c", 2, link=link) as (first, second):
        for member in (first, second):
            member.call(meshd.OP_INIT)
        assert first.call(meshd.OP_TASK) == 0 and first.counters["timeouts"] == 1
        assert first.call(99) == meshd.R_BAD_OP
        while behind := [m for m in (first, second) if m.counters["steps"] < 384]:
            for member, ticket in [(m, m.publish(meshd.OP_TASK)) for m in behind]:
                member.wait(ticket)
        assert first.view[:16].view("u4").tolist() == [
            0xB91E8262,
            0x3F22AED1,
            0xB91DF764,
            0x3DEDEAAE,
        ]


EVERYTHING = """
static int64_t *all, *own;
void launch(meshd_ctx *ctx) {
    all = meshd_array(ctx, "all", MESHD_I64, 5, MESHD_ANYWHERE);
    own = meshd_array(ctx, "own", MESHD_I64, 1, MESHD_LOCAL);
    if (meshd_setting(ctx, "a.b") != 2) meshd_refuse(ctx, "b must be 2");
}
void init(meshd_ctx *ctx) {
    *own = 10 + ctx->rank;
    meshd_allgather(ctx, MESHD_I64, own, all, 1);
}
void step(meshd_ctx *ctx) {
    all[3] = all[4] = *own;
    meshd_allreduce(ctx, MESHD_MAX, MESHD_I64, all + 3, 1);
    meshd_broadcast(ctx, 1, MESHD_I64, all + 4, 1);
    meshd_barrier(ctx);
    meshd_count(ctx, "twice", 2);
    if (ctx->step == 6) meshd_finish(ctx);
}
"""


def test_the_whole_interface(write_c, tmp_path):
    folder = write_c(EVERYTHING, 'counters = ["twice"]\n[config.a]\nb = 2')
    status = run_json(folder, "-n3", "--out", tmp_path)
    assert status["step"] == 7 and status["members"][2]["counters"]["twice"] == 14
    with np.load(tmp_path / "state.npz") as state:
        assert state["all"].tolist() == [10, 11, 12, 12, 11]
    refused = cli("run", folder, "--set", "a.b=3")
    assert (refused.returncode, refused.stderr) == (2, "meshd: b must be 2\n")


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("void step(meshd_ctx *ctx) { oops; }", 2, "program.c:2:29: error:"),
        ("int helper;", 2, "must define launch, init, step or task"),
        (
            "void step(meshd_ctx *c) { if (c->step == 5) *(volatile int *)0 = 1; }",
            1,
            "SIGSEGV) at step 5",
        ),
        (
            "void step(meshd_ctx *c) { float x[2] = {0};"
            "meshd_allreduce(c, MESHD_SUM, MESHD_F32, x, 1 + c->rank); }",
            1,
            "rank 1 called allreduce(float32 (2,)",
        ),
    ],
)
def test_mistakes_are_reported(source, status, words, write_c):
    done = cli("run", write_c(source), "-n2", "--steps=9")
    assert done.returncode == status and words in done.stderr


@pytest.mark.slow
def test_the_simulator_sees_state_in_a_static_variable(write_c):
    folder = write_c("""
        static int32_t *v, calls;
        void launch(meshd_ctx *ctx) { v = meshd_array(ctx, "v", MESHD_I32, 1, MESHD_ANYWHERE); }
        void step(meshd_ctx *ctx) { *v += ++calls; meshd_barrier(ctx); }
    """)
    (finding,) = json.loads(cli("sim", folder, "-n2", "--seeds=8", "--json").stdout)["findings"]
    assert "array 'v' differs" in finding["message"] and len(finding["faults"]) == 1
    assert finding["kind"] == "result" and "static variable" in finding["message"]


def test_the_simulator_sends_the_ops_that_it_is_given(write_c):
    folder = write_c("""
        static int32_t *v, gain;
        void launch(meshd_ctx *ctx) { v = meshd_array(ctx, "v", MESHD_I32, 1, MESHD_ANYWHERE); }
        void step(meshd_ctx *ctx) { *v += gain; }
        uint32_t task(meshd_ctx *ctx, uint32_t op, uint32_t arg) { gain = op == 7; return 0; }
    """)
    with pytest.raises(AssertionError, match=r"(?s)sends op 7.*--op 7"):
        simulate(folder, steps=50, seeds=30, ops=[7])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("exit(0)", "exited with status 0"),
        ("*(volatile int *)0 = 1", "program.c:3"),
        pytest.param("for (;;)", "longer than `task_ms`", marks=pytest.mark.slow),
    ],
)
def test_native_code_that_ends_the_simulator_is_a_failure(write_c, mistake, words):
    source = f"#include <stdlib.h>\nvoid step(meshd_ctx *ctx) {{ if (ctx->step == 5) {mistake}; }}"
    done = cli("sim", write_c(source, "task_ms = 1000"))
    assert done.returncode == 1 and words in done.stderr and "ends the simulator" in done.stderr


def test_each_load_sees_a_header_outside_the_folder_and_a_recovery_does_not(
    client, write_c, tmp_path
):
    header = tmp_path / "my board.h"
    source = f"""#include "{header}"
        uint32_t task(meshd_ctx *ctx, uint32_t op, uint32_t arg) {{ return GAIN; }}"""
    folder = write_c(source)
    for gain in (1, 2):
        header.write_text(f"#define GAIN {gain}")
        client.load(folder, name=f"g{gain}")
        assert client.task(f"g{gain}", 3)["result"] == gain
    kill(*pids(client.status("g1")))
    until(lambda: client.status("g1")["members"][0]["restarts"])
    assert client.task("g1", 3)["result"] == 1


def test_what_c_prints_stays_out_of_the_simulators_json(write_c):
    folder = write_c('#include <stdio.h>\nvoid step(meshd_ctx *ctx) { printf("step"); }')
    assert simulate(folder, steps=3, seeds=1).seeds == 1


def test_a_setting_that_a_double_would_round_is_refused(write_c):
    source = 'void launch(meshd_ctx *ctx) { meshd_setting(ctx, "mask"); }'
    done = cli("run", write_c(source, f"[config]\nmask = {2**53 + 1}"))
    assert done.returncode == 2 and f"cannot hold {2**53 + 1}" in done.stderr


def test_recording_many_points_is_recording_each():
    one, many = (
        Curves(Gauges(bytearray(control_bytes(1)), 0), {}, is_timed=False) for _ in range(2)
    )
    steps = np.arange(9000)
    for step in steps.tolist():
        one.record("x", step, step / 2)
    for part in np.split(steps, [1, 1, 700, 1025, 4099, 4100]):
        many.record_many("x", part, part / 2)
    assert many.save() == one.save()


MESSAGES = """
#include <string.h>
static int64_t *seen;
void launch(meshd_ctx *ctx) { seen = meshd_array(ctx, "seen", MESHD_I64, 1, MESHD_LOCAL); }
static void hear(const int64_t *values, size_t count) {
    for (size_t i = 0; i < count; i++) *seen = (*seen * 31 + values[i]) % 1000003;
    *seen += count;
}
void step(meshd_ctx *ctx) {
    static int64_t large[50000];
    int64_t rank = ctx->rank, right = (rank + 1) % 3, left = (rank + 2) % 3, own[6], got[12];
    size_t counts[3] = {1, 0, 2 + rank}, received[3];
    for (int i = 0; i < 6; i++) own[i] = *seen + 10 * rank + i;
    large[49999] = own[0];
    meshd_send(ctx, right, 1, MESHD_I64, large, 50000);
    hear(got, meshd_sendrecv(ctx, 2, MESHD_I64, right, own, 1 + rank, left, got, 12));
    hear(large + 49999, meshd_recv(ctx, left, 1, MESHD_I64, large, 50000) - 49999);
    hear(got, meshd_gather(ctx, 1, MESHD_I64, own, rank, got, 12, NULL));
    hear(got, meshd_scatter(ctx, 2, MESHD_I64, own, counts, got, 12));
    hear(got, meshd_alltoall(ctx, MESHD_I64, own, counts, got, 12, received));
    *seen += received[1];
    hear(got, meshd_reduce_scatter(ctx, MESHD_SUM, MESHD_I64, own, 5, got, 12));
    hear(own, meshd_sendrecv(ctx, 0, MESHD_I64, left, own, 6, right, own, 6));
}
"""


def expected_of_messages(steps):
    seen = [0, 0, 0]
    for _ in range(steps):
        own = [[seen[rank] + 10 * rank + i for i in range(6)] for rank in range(3)]
        parts = [[it[:1], [], it[1 : 3 + rank]] for rank, it in enumerate(own)]
        for rank, left, right in ((0, 2, 1), (1, 0, 2), (2, 1, 0)):
            for values, more in (
                (own[left][: 1 + left], 0),
                (own[left][:1], 0),
                (own[1][:1] + own[2][:2] if rank == 1 else [], 0),
                (parts[2][rank], 0),
                ([value for it in parts for value in it[rank]], len(parts[1][rank])),
                (np.array_split(np.sum(own, axis=0)[:5], 3)[rank].tolist(), 0),
                (own[right], 0),
            ):
                for value in values:
                    seen[rank] = (seen[rank] * 31 + value) % 1000003
                seen[rank] += len(values) + more
    return seen


def test_messages_and_uneven_collectives(client, write_c, link):
    client.load(write_c(MESSAGES), n=3, steps=30, link=link)
    assert client.wait("it")["error"] is None
    assert [client.get("it", "seen", r)["values"][0] for r in range(3)] == expected_of_messages(30)


@pytest.mark.slow
def test_they_survive_the_simulator(write_c):
    assert simulate(write_c(MESSAGES), 3, steps=10, seeds=20).faults["kill"]


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        ("meshd_recv(ctx, other, 7, MESHD_I32, x, 2)", "recv(source=0, tag=7) in step 0, at {}:4"),
        ("if (other) meshd_barrier(ctx)", "rank 0 waits in barrier() in step 0, at {}:4"),
        (
            "meshd_gather(ctx, ctx->rank, MESHD_I32, x, 1, x, 2, 0)",
            "gather(root=1) in step 0, at {}:4",
        ),
        ("meshd_send(ctx, 2, 0, MESHD_I32, x, 1)", "must be a rank from 0 to 1, not 2"),
        ("meshd_send(ctx, other, 5, MESHD_I32, x, 1)", "a message with tag 5 in step 0"),
        (
            "meshd_sendrecv(ctx, 0, MESHD_I32, other, x, 2, other, &other, 1)",
            "does not fit: it is 2 of int32, and there is room for 1 of int32",
        ),
    ],
)
def test_mistakes_with_messages_are_named(client, write_c, call, shown):
    folder = write_c(
        f"void step(meshd_ctx *ctx) {{\nint x[2] = {{0}}, other = !ctx->rank;\n{call};\n}}"
    )
    client.load(folder, n=2, steps=3)
    assert shown.format(folder / "program.c") in client.wait("it")["error"]


def test_items_in_c(client, write_c):
    source = """
        #include <stdlib.h>
        void item(meshd_ctx *ctx, int64_t item) {
            float halves[] = {item / 2.0f, 0.5f};
            if (item == 1) meshd_result(ctx, MESHD_F32, halves, 2);
            if (item == 2) meshd_result_float(ctx, 0.25);
            if (item == 3) meshd_refuse(ctx, "not three");
            if (item == 4) abort();
            if (item < 0) meshd_result_int(ctx, 2 * item);
        }
    """
    client.load(write_c(source, 'policy = "job"'), n=2)
    array, *plain = client.map("it", [1, 2, -(2**40), 0])
    assert (array.dtype, array.tolist(), plain) == ("f4", [0.5, 0.5], [0.25, -(2**41), None])
    for item, words in ((3, "not three"), (4, "SIGABRT"), ("x", "whole numbers")):
        with pytest.raises(meshd.Error, match=words):
            list(client.map("it", [item]))


def test_pipes_in_c(client, write_c):
    # A program without jobs or an inbox may use these names as it likes.
    source = (
        "static int item, consume; void step(meshd_ctx *c) { meshd_push(c, NULL, &c->step, 8); }"
    )
    client.load(write_c(source, 'feeds = ["sink:n"]'), steps=3000)
    source = """
        void consume(meshd_ctx *ctx, const void *record, size_t bytes) {
            uint64_t next = *(const uint64_t *)record + bytes;
            meshd_push(ctx, NULL, &next, sizeof next);
        }
    """
    folder = write_c(source, 'inbox = "64:8"\ninbox_type = "n"')
    records = (client.load(folder, name="sink"), client.follow("sink"))[1]
    assert [int.from_bytes(next(records)[1], "little") for _ in range(3000)] == [*range(8, 3008)]
    with launch(folder) as (member,):
        member.consume(bytes(8))
        assert member.pushed == [b"\x08" + bytes(7)]
