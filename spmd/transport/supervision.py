"""Under a launcher, ends the whole job when one process fails or leaves early, and says which it was.

A process that exits first meets the others. If they are exiting too, all leave in peace; if they are in
a collective, all stop with an error; and if they do not answer a failed one in time, it aborts the job.

Python tells an exit handler of an exception, but not of the status given to `sys.exit`. Such a process
counts as having finished, and keeps its status if the others have finished too.
"""

import atexit
import sys
import threading
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from spmd.mesh.errors import SpmdError

from . import exits
from .agreement import Ending
from .launch_env import TORCHRUN, LaunchEnv, launch_env
from .transport import current, transport_class

_INTERRUPTED = Ending(130, "was interrupted")
_EXITED = Ending(0, "exited")

_declared: Ending | None = None
_gone = threading.Event()


def supervise() -> None:
    """Watch for this process's end. It starts no MPI, and without a launcher it does nothing."""
    env = launch_env()
    if env is None or env.size == 1 or env.alone or not env.wired:
        return
    if env.launcher == TORCHRUN:  # `_leave` may import torch, which needs these; they refuse to load at exit
        import_module("concurrent.futures.thread")
        import_module("concurrent.futures.process")
    atexit.register(_leave, env)
    threading.Thread(target=_watch, args=(env,), name="spmd watchdog", daemon=True).start()
    if env.launcher == "PMI":
        exits.post_witness(env)


def exit_with(status: int) -> NoReturn:
    """`sys.exit`, after which a status other than 0 ends the job as an exception does."""
    global _declared
    _declared = Ending(status, f"exited with status {status}")
    sys.exit(status)


def _ending() -> Ending:
    """How this process is ending, as far as can be told so far."""
    if _declared:
        return _declared
    error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    at_a_prompt = sys.flags.inspect or hasattr(sys, "ps1")
    if at_a_prompt or traceback is None or traceback.tb_frame.f_back:  # debuggers and test runners set these
        return _EXITED
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    return Ending(
        1, f"raised {type(error).__name__}: {' '.join(str(error).splitlines()[:1]):.300}".rstrip(": ")
    )


def _watch(env: LaunchEnv) -> None:
    """Abort the job if this process has failed but is held up: by the others, or by a thread of its own."""
    while not (ending := _ending()).status:
        if _gone.wait(0.2):
            return
    if not _gone.wait(1 if ending.status == _INTERRUPTED.status else exits.GRACE_SECONDS):
        _abandon(env, ending)


def _leave(env: LaunchEnv) -> None:
    if launch_env() is None:  # a forked child
        return
    ending = _ending()
    exits.flush()
    try:
        library = transport_class()
        if library.out_of_step():
            _abandon(env, ending)
        if not library.closed() and not library.excuse(env, ending):
            current().leave(ending)
        library.release()
    except SpmdError:  # there is no job to leave, which the calls that needed one have said
        pass
    except KeyboardInterrupt:
        _abandon(env, _INTERRUPTED)
    except Exception:
        _abandon(env, ending)
    _gone.set()
    exits.dismiss_witness()


def _abandon(env: LaunchEnv, ending: Ending) -> NoReturn:
    exits.announce(f"{env} {ending.words}; stopping the others")
    exits.dismiss_witness()
    with suppress(SpmdError):
        transport_class().abort(ending.status or 1)
    exits.quit_now(ending.status or 1)
