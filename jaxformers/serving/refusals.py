"""Why a request gets no answer. Each protocol puts this in its own shape."""


class Refusal(Exception):
    def __init__(self, status: int, message: str, *, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.code = status, message, field, code
