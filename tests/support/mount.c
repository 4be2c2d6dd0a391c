/* Preloaded into a Runtime, so that the folder $MOUNT_ROOT behaves as a mount that can stop answering.
 * While the file $MOUNT_HUNG exists, a call that names a path there blocks. The main thread, which runs the
 * event loop, is not blocked: its calls are listed in $MOUNT_LOOP_LOG, hung or not. Linux with glibc. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void note(const char *variable, const char *path) {
    int log = syscall(SYS_openat, AT_FDCWD, getenv(variable), O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(log, "%s\n", path);
    close(log);
}

static int is_hung(void) { return !syscall(SYS_faccessat, AT_FDCWD, getenv("MOUNT_HUNG"), F_OK); }

static void reach(const char *path) {
    const char *root = getenv("MOUNT_ROOT");
    if (!root || !path || strncmp(path, root, strlen(root))) return;
    if (syscall(SYS_gettid) == getpid()) return note("MOUNT_LOOP_LOG", path);
    if (is_hung()) note("MOUNT_WAIT_LOG", path);
    while (is_hung()) usleep(10000);
}

/* Each of these takes at most four arguments, all of them integers or pointers. */
typedef long call(long, long, long, long);
#define WRAP(name, path)                                                   \
    long wrapped_##name(long a, long b, long c, long d) __asm__(#name);    \
    long wrapped_##name(long a, long b, long c, long d) {                  \
        reach((const char *)path);                                         \
        return ((call *)dlsym(RTLD_NEXT, #name))(a, b, c, d);              \
    }

WRAP(stat64, a)
WRAP(lstat64, a)
WRAP(fstatat64, b)
WRAP(open64, a)
WRAP(opendir, a)
WRAP(readlink, a)
WRAP(access, a)
