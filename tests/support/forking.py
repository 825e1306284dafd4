"""Runs `python ...` in a fork of this process, which has paid for importing torch already.

The fork is a real child with its own exit code, signals, arguments, environment and streams. Unlike
a fresh interpreter it keeps this process's modules, with any patches, and its line in `ps`.
"""

import atexit
import ctypes
import faulthandler
import functools
import gc
import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
import types
import warnings

from ntp.forks import unshare_locks

_popen_init = subprocess.Popen.__init__
_kept = []  # streams that would otherwise flush the parent's text as they are freed
_MADV_COLLAPSE, _HUGE_PAGE_BYTES = 25, 2 << 20


class Popen(subprocess.Popen):
    """Forks for a command of this Python's where it can, and starts any other as usual."""

    def __init__(self, args, **options):
        merge_pages()
        _init(self, args, **options)


def _init(process, args, *more, **options):
    environment = dict(options.get("env") or os.environ)
    if isinstance(args, list | tuple) and args[0] == sys.executable and _can_fork(environment):
        prepare = options.get("preexec_fn") or (lambda: None)
        # Popen calls this once it has set up the streams, the folder and the session.
        options["preexec_fn"] = functools.partial(_become, [*map(str, args)], environment, prepare)
    _popen_init(process, args, *more, **options)


def execv(_path, command):
    """In place of `os.execv`, for a command of this Python's in a process that is a fork."""
    _become(command, dict(os.environ), lambda: None)


def _can_fork(environment):
    """Libraries have read these once and for all, and no fork can use a GPU or an OpenMP pool."""
    return (
        environment.get("CUDA_VISIBLE_DEVICES") == "" and environment.get("OMP_NUM_THREADS") == "1"
    )


def merge_pages():
    """Moves the heap to huge pages, where Linux allows: a fork then has far fewer to map."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    with open("/proc/self/maps") as maps:
        regions = [line.split() for line in maps]
    for span, access, _, _, inode, *_ in regions:
        start, stop = (int(address, 16) for address in span.split("-"))
        if (access, inode) == ("rw-p", "0") and stop - start >= _HUGE_PAGE_BYTES:
            madvise(start, stop - start, _MADV_COLLAPSE)


def leave_pytest():
    """In a fork: pytest's hooks would keep output, warnings and threads' errors to themselves."""
    gc.freeze()  # a collection would copy every page that holds an object
    unshare_locks()
    _kept.extend((sys.stdout, sys.stderr))
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    sys.excepthook, sys.unraisablehook = sys.__excepthook__, sys.__unraisablehook__
    threading.excepthook = threading.__excepthook__
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    warnings.showwarning = _show_warning
    for category in (DeprecationWarning, PendingDeprecationWarning):  # as Python does by default
        warnings.simplefilter("ignore", category)
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in list(getattr(logger, "handlers", ())):
            if type(handler).__module__.startswith("_pytest"):
                logger.removeHandler(handler)
            elif type(handler) is logging.StreamHandler:
                _kept.append(handler.stream)
                handler.stream = sys.stderr


def _show_warning(message, category, filename, lineno, file=None, line=None):
    sys.stderr.write(warnings.formatwarning(message, category, filename, lineno, line))


def _become(command, environment, prepare):
    code = 1
    try:
        leave_pytest()
        _reset_signals()
        prepare()
        _drop_descriptors()
        os.environ.clear()
        os.environ.update(environment)
        atexit._clear()
        gc.enable()
        subprocess.Popen.__init__ = _init  # for the ranks that torchrun starts
        code = _interpret(command)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        if code < 0:
            signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        os._exit(code)


def _reset_signals():
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


def _drop_descriptors():
    """Those that an exec closes. The numbers stay taken, as inherited objects may close them."""
    numbers = [int(name) for name in os.listdir("/proc/self/fd")]
    null = os.open(os.devnull, os.O_RDWR)
    for number in numbers:
        if number != null and not os.get_inheritable(number):
            os.dup2(null, number, inheritable=False)


def _interpret(command):
    """Returns the exit code, negative for a signal."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.orig_argv = command
    try:
        _run_main(*command[2 if command[1] == "-u" else 1 :])
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return (request.code or 0) % 256
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.excepthook(*sys.exc_info())
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _run_main(first, *rest):
    if first == "-m":
        sys.argv = ["-m", *rest[1:]]
        sys.path.insert(0, os.getcwd())
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        sys.path.insert(0, "")
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    else:
        sys.argv = [first, *rest]
        sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
        runpy.run_path(first, run_name="__main__")
