"""Picks the frames of a traceback that say where an error was raised."""

import re
from collections.abc import Sequence

from engine_adapter.engines import all_engines

from ..text.tracebacks import errors_in, raised_from, without_environment

INNERMOST = 4
# A crash's stack has no comma there, and lists the innermost frame first.
_CRASH_FRAME = re.compile(r'", line \d{1,9} in ')
_SCRIPT = re.compile(r'File "(?P<folder>/[^"]{1,500})/[^"/]{1,200}\.py".{1,20} in <module>')
RAYS_FOLDERS = ("/ray/_private/", "/ray/serve/")
_FORMATS = [form for engine in all_engines() if (form := engine.log_format())]
_SURELY_A_LIBRARYS = ("-packages/", *RAYS_FOLDERS, *(f for form in _FORMATS for f in form.source_folders))
_ENGINES = "|".join(engine.name for engine in all_engines())
# An installed package, an engine's source tree, or a path that was shortened.
_WITHIN_A_LIBRARY = re.compile(rf'(?:.*(?:-packages|/(?:{_ENGINES}))| *File "[^/"]+)(/.*)')


def frames_in(traceback: str) -> list[str]:
    return [
        without_environment(line) for line in traceback.splitlines() if line.lstrip().startswith('File "')
    ]


def innermost_frames(traceback: str) -> str:
    return "\n".join(frames_in(traceback)[-INNERMOST:])


def own_frames(traceback: str) -> list[str]:
    """Innermost last, and without those of a parent, such as Ray's caller, that only quotes its child."""
    if (frames := frames_in(traceback)) and _CRASH_FRAME.search(frames[0]):
        return frames[::-1]
    chain = errors_in(traceback)
    start = max((at for at, error in enumerate(chain) if error.quoted), default=0)
    # An error lies deeper than the wrapper that was raised from it.
    wrapped = raised_from(chain[start:]) if chain else []
    errors = [*chain[start : len(chain) - len(wrapped)], *wrapped]
    own = [frame for error in errors for frame in error.frames] or frames
    script = _SCRIPT.match(chain[-1].frames[0]) if chain and chain[-1].frames else None
    return [_without_users_folder(frame, script["folder"]) for frame in own] if script else own


def passes_through(frames: Sequence[str], *folders: str) -> bool:
    """Only a library's folders count: users give theirs the same names."""
    paths = (found[1] for frame in frames if (found := _WITHIN_A_LIBRARY.match(frame)))
    return any(f"/{folder}/" in path for path in paths for folder in folders)


def _without_users_folder(frame: str, folder: str) -> str:
    """People name a script's folder after the library that it uses. But a library has scripts too."""
    return frame if any(sign in frame for sign in _SURELY_A_LIBRARYS) else frame.replace(f'"{folder}/', '"/')
