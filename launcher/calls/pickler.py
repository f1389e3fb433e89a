"""The pickler for calls. It is apart so that only a call pays for importing cloudpickle."""

import dis
import linecache
import marshal
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that notes the modules to send along, and the source of code sent by value."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.imports: set[str] = set()
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, ModuleType):
            self.imports.add(item.__name__)
        elif isinstance(item, type | FunctionType):
            self.imports.add(item.__module__ or "")
        elif isinstance(item, CodeType):
            self.imports.update(_imports(item))
            self.sources[item.co_filename] = linecache.getlines(item.co_filename)
            # cloudpickle's own way drops the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)


def _imports(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _imports(constant)
