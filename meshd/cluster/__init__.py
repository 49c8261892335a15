"""Groups across hosts. It carries out what `meshd.core.cluster` decides.

host.py        one host, put together from the parts below. Start here
membership/    etcd: which hosts are alive, who leads each group, and where its ranks are
leading/       an ordinary daemon for each group that this host leads, and a deputy's copy of
               its files. Taking over is just that daemon's restart on another host
ranks/         a group's workers on other hosts, and the rounds between them
slurm/         one run over the tasks of a Slurm job step, without etcd
network/       connections between hosts
dispatcher.py  clients' calls, each routed to its group's leader
server.py      other hosts' calls
"""
