"""A communicator's state, and error handlers."""

from collections.abc import Callable
from operator import index
from typing import Any

from meshd.script import libraries
from meshd.script.engine import engine
from meshd.script.mpi.constants import ANY_SOURCE, ANY_TAG, MAX_TAG, PROC_NULL, ROOT
from meshd.script.mpi.errors import MPIError, error
from meshd.script.mpi.handles import Handle, State
from meshd.script.team import Team, derive_context


class Reaction(State):
    def __init__(self, react: Callable[[Any, MPIError], object] | None = None) -> None:
        self.react = react


class Errhandler(Handle[Reaction]):
    _error = "ERRHANDLER"

    def Free(self) -> None:
        self._live  # noqa: B018
        self._release()


def _abort(communicator: object, problem: MPIError) -> None:
    libraries.rank.abort(
        problem.error_class, f"met an error that its handler makes fatal: {problem}"
    )


Errhandler._define_null("ERRHANDLER_NULL", Reaction())
Errhandler._define("ERRORS_ARE_FATAL", Reaction(_abort))
Errhandler._define("ERRORS_ABORT", Reaction(_abort))
ERRORS_RETURN = Errhandler._define("ERRORS_RETURN", Reaction())


class Context(State):
    """Its calls name *peers*: its own members or, in an intercommunicator, the other group's."""

    team: Team
    wrap: Callable[["Context"], Any]  # makes a handle for it
    topology: Any = None
    attached: object = None  # the buffer for buffered sends
    private: Any = None  # these three are for mpi4py's own Python code
    local: Any = None
    private_tags = 0
    reaction = ERRORS_RETURN._mpi

    def __init__(
        self,
        id: int,
        ranks: tuple[int, ...],
        remote: tuple[int, ...] = (),
        *,
        is_world: bool = False,
    ) -> None:
        """Its ranks are those in the whole group."""
        self.id = id
        self.ranks = ranks
        self.remote = remote
        self.peers = remote or ranks
        self.is_world = is_world
        self.hints: dict[str, str] = {}
        self.locks: dict[object, Any] = {}
        self._offspring: dict[object, int] = {}
        if ranks:
            self.rank = ranks.index(engine.rank)
            members = min(ranks + remote, remote + ranks)
            self.team = Team(id, members, has_rounds=is_world)
            self.peer_indices = [members.index(peer) for peer in self.peers]  # in the team

    def next_id(self, key: object = None) -> int:
        """For a new communicator. The ranks that make it have all made as many with this key."""
        self._offspring[key] = count = self._offspring.get(key, 0) + 1
        return derive_context(self.id, key, count)

    def derive(self, id: int, ranks: tuple[int, ...], remote: tuple[int, ...] = ()) -> "Context":
        child = Context(derive_context(id, sorted([ranks, remote])), ranks, remote)
        child.reaction = self.reaction
        return child

    def handled(self, problem: MPIError) -> MPIError:
        if react := self.reaction.react:
            react(Context.wrap(self), problem)
        return problem

    def refusal(self, name: str, detail: str) -> MPIError:
        return self.handled(error(name, detail))

    def peer(self, rank: int, *, may_be_any: bool = False) -> int:
        """Its rank in the whole group, unless it is PROC_NULL or ANY_SOURCE."""
        if 0 <= index(rank) < len(self.peers):
            return self.peers[rank]
        if rank == PROC_NULL or (may_be_any and rank == ANY_SOURCE):
            return index(rank)
        raise self.refusal(
            "RANK", f"there is no rank {rank} in a communicator of {len(self.peers)}"
        )

    def tag(self, tag: int, *, may_be_any: bool = False) -> int:
        if 0 <= index(tag) <= MAX_TAG or (may_be_any and tag == ANY_TAG):
            return index(tag)
        raise self.refusal("TAG", f"a tag is from 0 to {MAX_TAG}, not {tag}")

    def roles(self, root: int) -> tuple[bool, int | None]:
        """Whether this rank is the root and, if it has a part to send or to receive, the root's
        index in the team."""
        if self.remote and root in (ROOT, PROC_NULL):
            return root == ROOT, None
        if not 0 <= index(root) < len(self.peers):
            raise self.refusal(
                "ROOT", f"there is no rank {root} among {len(self.peers)} to be the root"
            )
        return not self.remote and root == self.rank, self.peer_indices[root]

    def rooted(self, name: str, root: int, *more: str) -> str:
        """A collective's text, which the two sides of an intercommunicator must agree on too."""
        shown = more if self.remote else (*more, f"root={root}")
        return f"{name}({', '.join(shown)})"
