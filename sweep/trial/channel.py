"""The worker's line to the coordinator. What was sent survives the worker's death."""

from typing import IO, Any

from sweep.records.format import to_json


class Channel:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._warnings: dict[str, str] = {}
        self.phase = "start"
        self.step: int | None = None  # that a real run is in the middle of

    def send(self, **fields: Any) -> None:
        """Set fields of the record. A later value replaces an earlier one."""
        self._stream.write(to_json(fields) + "\n")
        self._stream.flush()

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.send(phase=phase)

    def warn(self, name: str, message: str) -> None:
        """A later message replaces the one of its name, except that unused settings add up."""
        earlier = self._warnings.get(name, "") if name == "unused_setting" else ""
        self._warnings[name] = earlier if message in earlier else f"{earlier} {message}".lstrip()
        self.send(warnings=self._warnings)
