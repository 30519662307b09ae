"""The side of each Python that the script starts."""

import resource
from contextlib import ExitStack

from rematch.sandbox import bytecode, programs
from rematch.sandbox.libraries import redirect_libraries
from rematch.sandbox.overlay import Overlay
from rematch.sandbox.redirect import Deny, Redirect


def enter_sandbox(forever: ExitStack, scratch: str, deny: Deny) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash would leave a file.
    files = Redirect(Overlay(scratch), deny)
    if not programs.is_supervised():
        programs.refuse_unsupervised(files)
    files.install()
    bytecode.collect(files.overlay)
    programs.note_lines(files)
    redirect_libraries(forever, files)
