"""Why a profile could not be taken."""

from http import HTTPStatus

from makespan.model.errors import UserError


class ProfilingError(UserError):
    """Its message explains the cause plainly. The default status means: not in the target's present state."""

    def __init__(self, message: str, status: int = HTTPStatus.CONFLICT) -> None:
        super().__init__(message)
        self.status = int(status)
