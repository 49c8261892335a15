"""A backend for `torch.distributed`, on the engine. It takes gloo's place, under gloo's name.

install.py        the private names of PyTorch's that are replaced, as it is imported
process_group.py  the collectives and messages
tensors.py        a tensor's bytes, and how to fold them
"""
