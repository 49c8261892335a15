"""The key-value store of a script whose ranks are on several hosts."""

from typing import NoReturn

import torch.distributed as dist


class NoStore(dist.Store):  # type: ignore[misc,unused-ignore]
    """Collectives do not need one, and one for each host would give wrong answers."""

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise NotImplementedError(
            "meshd has no torch.distributed store across hosts; use a collective, such as "
            "broadcast_object_list"
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse  # type: ignore[assignment,unused-ignore]
