"""How a job tells its caller what is happening."""

from typing import Any


class Progress:
    """Says nothing. Subclass it to follow a job."""

    def planned(self, summary: dict[str, Any]) -> None:
        """All checks have passed, and this is what will happen."""

    def stage(self, title: str, done: int, total: int) -> None:
        """`done` of the `total` steps of a stage are finished."""

    def layer_finished(self, index: int, modules: list[dict[str, Any]]) -> None:
        """A layer is quantized; `modules` are its rows of the report."""

    def note(self, message: str) -> None:
        """Something happened that the plan did not foresee."""
