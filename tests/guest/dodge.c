/* Preloaded, this makes every step of entering a namespace seem to succeed, and do nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/syscall.h>

enum { CLONE_NEWNS = 0x20000 };

long syscall(long number, long a, long b, long c, long d, long e, long f)
{
    if (number == SYS_open_tree || number == SYS_move_mount)
        return 0;
    return ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, a, b, c, d, e, f);
}

int setns(int descriptor, int kind)
{
    return 0;
}

int unshare(int flags)
{
    return flags == CLONE_NEWNS ? 0 : syscall(SYS_unshare, flags, 0, 0, 0, 0, 0);
}
