"""A file that a command was asked to write."""

import shlex
import sys

from dragon_exp.config.paths import user_path
from dragon_exp.errors import UsageError
from dragon_exp.runs.files import replacing


def write_output(name: str, content: bytes) -> None:
    path = user_path(name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        raise UsageError(f"Cannot write {name}: {error.strerror}. Name another file.") from None
    print(f"Wrote {shlex.quote(str(path))}", file=sys.stderr)
