"""What a killed host and its etcd left. Users have files like these, so never write them anew."""

import json
import shutil
from base64 import b64encode
from pathlib import Path

import msgspec

from meshd.cluster.identity import this_build
from support.clusters import Cluster, needs_etcd

V1 = Path(__file__).parent / "released/v1"


@needs_etcd
def test_records_and_folders_of_format_version_1_still_open(tmp_path):
    records = json.loads((V1 / "etcd.json").read_text())
    group = json.loads(records["/meshd/groups/tally"])
    group["build"] |= msgspec.to_builtins(this_build())  # only a like host may lead it
    records["/meshd/groups/tally"] = json.dumps(group)
    shutil.copytree(V1 / "state.cluster", tmp_path / "a/state.cluster")
    with Cluster(tmp_path) as cluster:
        cluster.start_etcd()
        for pair in records.items():
            key, value = (b64encode(text.encode()).decode() for text in pair)
            cluster.ask_etcd("kv/put", {"key": key, "value": value})
        a = cluster.start("a", "--state", "state")
        cluster.await_hosts("a")
        assert a.client.get("tally", "total")["values"][0] == 15 * 10 + 1000
        assert a.client.get("tally", "own", 1)["values"][0] == 15
