"""Why a model's code was stopped or died, and at which line: as one message, with the next step."""

import re
import signal

from vitspec.config.settings import Settings
from vitspec.errors import OverLimit, VitspecError
from vitspec.locations import is_installed, is_users, locate, place_in_words
from vitspec.results import Location

GUARD_SCRIPTS = 'Put script code, such as argument parsing, under `if __name__ == "__main__":`.'
SMALLER_MODEL = "Name a class or factory that takes its sizes as arguments, and leave them to be drawn."

# As faulthandler writes a stack: innermost first, and in ASCII.
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_STACK_LINE = re.compile(r"\s|$|Fatal Python error|Current thread|Thread 0x|Stack \(|Extension modules")
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_LAST_WORDS = 200  # characters


def capitalised(doing: str | None) -> str:
    doing = doing or "examining the model"
    return doing[:1].upper() + doing[1:]


def out_of_time(doing: str | None, settings: Settings, location: Location | None) -> VitspecError:
    return VitspecError(
        f"{capitalised(doing)} did not end within the time limit of {settings.time_limit:g} s, and was stopped"
        f"{place_in_words(location)}. If it is only slow, raise the limit with --vit-time-limit SECONDS."
    )


def out_of_memory(doing: str | None, settings: Settings, location: Location | None) -> OverLimit:
    return OverLimit(
        f"{capitalised(doing)} went over the memory limit of {settings.memory_limit:g} GB, and was stopped"
        f"{place_in_words(location)}. Raise the limit with --vit-memory-limit GB, or check the model at a smaller size."
    )


def died(doing: str | None, exit_code: int, log: str) -> VitspecError:
    """`exit_code` is negative for a signal, and `log` is what the process wrote to its standard error."""
    subject, place = capitalised(doing), place_in_words(users_line(log))
    said = [line for line in log.splitlines() if not _STACK_LINE.match(line)]
    words = f" Its last words were: {said[-1][:_LAST_WORDS]}" if said else ""
    if exit_code >= 0:
        return VitspecError(f"{subject} ended the process with exit code {exit_code}{place}. {GUARD_SCRIPTS}{words}")
    name = next((one.name for one in signal.Signals if one == -exit_code), f"signal {-exit_code}")
    if name == "SIGKILL":
        return VitspecError(
            f"{subject} was ended by SIGKILL, which a system sends when it runs out of memory. Give it more, or set "
            "--vit-memory-limit GB below what it has."
        )
    return VitspecError(
        f"{subject} crashed the process with {name} ({signal.strsignal(-exit_code)}){place}. Look for a C extension "
        f"or a custom kernel that was built for another torch, or that is given float64.{words}"
    )


def users_line(log: str, own_first: bool = False) -> Location | None:
    """The user's innermost line in the last stack of a log. With `own_first`, a library's only if there is no other."""
    frames = []
    for escaped, line, function in _FRAME.findall(log.rpartition("Current thread 0x")[2]):
        file = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), escaped)
        if is_users(file):
            frames.append((file, int(line), function))
    if own_first:
        frames.sort(key=lambda frame: is_installed(frame[0]))
    return locate(*frames[0]) if frames else None
