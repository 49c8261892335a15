"""A backend for `torch.distributed`, on the engine. It takes gloo's place, under gloo's name.

install.py        the private names of PyTorch's that are replaced, as it is imported
process_group.py  the collectives and messages
no_store.py       what stands in for the key-value store across hosts
tensors.py        a tensor's bytes, and how to fold them
"""
