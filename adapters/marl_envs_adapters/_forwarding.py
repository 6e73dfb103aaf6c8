"""Reading a simulator's attributes through its adapter."""

from typing import Any


class Forwarding:
    """Reads the attributes that an adapter lacks from its simulator, and refuses a write that would hide one."""

    _name = "unnamed"

    def _owners(self) -> tuple[Any, ...]:
        """Return the objects to look in, in order; none while the adapter is being built."""
        return ()

    def __getattr__(self, name: str) -> Any:
        if (owner := self.__owner(name)) is not None:
            return getattr(owner, name)
        if hasattr(type(self), name) or name.startswith("_"):
            return object.__getattribute__(self, name)  # Raises the error of a property that failed.
        raise AttributeError(f"Neither {type(self).__name__} nor its game, {self._name}, has an attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        # A user's subclass may mean to have an attribute of that name.
        if type(self).__module__.startswith(__package__) and (owner := self.__owner(name)) is not None:
            raise AttributeError(
                f"{name!r} belongs to the simulator's {type(owner).__name__}, and setting it on the adapter would "
                "change nothing there. Set it on env.unwrapped, or for a VMAS scenario on env.scenario."
            )
        object.__setattr__(self, name, value)

    def __owner(self, name: str) -> Any:
        if name.startswith("_") or name in vars(self) or hasattr(type(self), name):
            return None
        return next((owner for owner in self._owners() if hasattr(owner, name)), None)
