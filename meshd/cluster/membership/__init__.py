"""This host's place in the cluster, and what it knows of the others, by way of etcd."""
