"""Several simulated hosts, with a network between them and a model of etcd."""
