"""Confines its own process, and then runs a program in it. It is a script, and imports nothing of Etude's."""

import ctypes
import errno
import json
import linecache
import os
import signal
import site
import sys
import sysconfig
import traceback
from contextlib import suppress
from types import ModuleType

_PR_SET_PDEATHSIG = 1
_CLONE_THREAD = 0x10000
_SYSTEM = ("/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/lib", "/lib64", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/urandom")
# Every other system call fails. Landlock decides which paths those that take one may use.
_ALLOWED = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 pipe pipe2 ftruncate fsync getdents64 getcwd
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat
    unlink unlinkat rename renameat renameat2
    mmap munmap mremap mprotect madvise brk mbind
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm setitimer getitimer
    futex set_robust_list rseq set_tid_address sched_yield sched_getaffinity restart_syscall exit exit_group
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage getrlimit
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    getpid gettid getuid geteuid getgid getegid getrandom uname sysinfo
"""


def _limit_resources(seconds: int, memory_mb: int, file_bytes: int) -> None:
    import resource

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    limits = {"CPU": seconds, "AS": memory_mb << 20, "FSIZE": file_bytes, "NOFILE": 32, "CORE": 0}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))


def _restrict_files() -> None:
    from py_landlock import AccessFs, Landlock

    # Only installed packages can be read. The folder of an editable install is the user's own code.
    packages = [*site.getsitepackages(), *filter(None, [sysconfig.get_path("stdlib")])]
    libraries = [os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]  # noqa: PTH118
    rules = Landlock(strict=False)  # the newer rights are covered by seccomp
    for path in filter(os.path.exists, (*packages, *libraries, *_SYSTEM, *_DEVICES)):
        listing = AccessFs.READ_DIR if os.path.isdir(path) else AccessFs(0)  # noqa: PTH112
        rules.add_path_rule(path, access=AccessFs.READ_FILE | listing)
    rules.add_path_rule("/dev/null", access=AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
    writing = AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.MAKE_REG | AccessFs.REMOVE_FILE
    rules.add_path_rule(".", access=AccessFs.READ_FILE | AccessFs.READ_DIR | writing).apply()
    with suppress(PermissionError):
        os.listdir("/")  # noqa: PTH208
        raise OSError("Landlock has no effect")


def _confine() -> None:
    import pyseccomp as seccomp  # it runs a program to find its library, so it comes before any restriction

    _restrict_files()
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    for name in _ALLOWED.split():
        rules.add_rule(seccomp.ALLOW, name)
    # Before Linux 6.2, Landlock would let a file that may only be read be opened with truncation.
    for mask, value in ((os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)):
        rules.add_rule(seccomp.ALLOW, "openat", seccomp.Arg(2, seccomp.MASKED_EQ, mask, value))
    for command in (0, 1, 2, 3, 4, 1030):  # these duplicate a descriptor or set its flags, and none sends a signal
        rules.add_rule(seccomp.ALLOW, "fcntl", seccomp.Arg(1, seccomp.EQ, command))
    rules.add_rule(seccomp.ALLOW, "ioctl", seccomp.Arg(1, seccomp.EQ, 0x5451))  # FIOCLEX, by which Python opens files
    rules.add_rule(seccomp.ERRNO(errno.ENOTTY), "ioctl", seccomp.Arg(1, seccomp.EQ, 0x5401))  # is it a terminal?
    rules.add_rule(seccomp.ALLOW, "prlimit64", seccomp.Arg(2, seccomp.EQ, 0))  # limits may be read, but not set
    rules.add_rule(seccomp.ALLOW, "tgkill", seccomp.Arg(0, seccomp.EQ, os.getpid()))
    # Threads may start, but no process. The flags of clone3 cannot be inspected, and without it libc uses clone.
    rules.add_rule(seccomp.ALLOW, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    rules.load()


def main() -> None:
    settings = json.loads(sys.argv.pop())
    with open(settings.pop("source"), encoding="utf-8") as file:  # noqa: PTH123
        source = file.read()
    _limit_resources(**settings)
    _confine()
    name = sys.argv[0] = "program.py"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    launcher, program = sys.modules["__main__"], ModuleType("__main__")
    sys.modules.update(__main__=program, launcher=launcher)
    try:
        exec(compile(source, name, "exec"), vars(program))
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    main()
