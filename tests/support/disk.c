/* Preloaded into a process under test. For files under $DISK_ROOT, it hands each sync to the Disk of
 * disk.py, which listens at $DISK_SOCKET, and waits to be told how the sync goes. Linux only. */

#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static atomic_int room = INT_MAX; /* the bytes that a filling disk still takes, or INT_MAX */

static int is_on_disk(int fd) {
    char link[64], path[PATH_MAX] = "";
    const char *root = getenv("DISK_ROOT");
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return root && readlink(link, path, sizeof path - 1) > 0 && !strncmp(path, root, strlen(root));
}

/* `scope` is 1 for this file alone, and * for all of the disk. */
static int report_sync(int fd, char scope) {
    if (!is_on_disk(fd)) return 0;
    struct sockaddr_un address = {AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", getenv("DISK_SOCKET"));
    int peer = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connect(peer, (void *)&address, offsetof(struct sockaddr_un, sun_path) + 1 + length)) abort();
    char answer = 0;
    dprintf(peer, "%c/proc/%d/fd/%d", scope, getpid(), fd);
    while (read(peer, &answer, 1) < 0 && errno == EINTR) continue;
    close(peer);
    if (answer == 'F') room = 10; /* so the next write is torn */
    if (answer == 'F' || answer == 'K') return 0;
    errno = EIO;
    return -1;
}

int fsync(int fd) { return report_sync(fd, '1'); }

int fdatasync(int fd) { return fsync(fd); }

int syncfs(int fd) { return report_sync(fd, '*'); }

static ssize_t write_what_fits(long call, int fd, const void *data, size_t size, off64_t offset) {
    if (room != INT_MAX && is_on_disk(fd)) {
        size_t left = atomic_exchange(&room, 0);
        if (!left) return errno = ENOSPC, -1;
        if (size > left) size = left;
    }
    return syscall(call, fd, data, size, offset);
}

ssize_t write(int fd, const void *data, size_t size) { return write_what_fits(SYS_write, fd, data, size, 0); }

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    return write_what_fits(SYS_pwrite64, fd, data, size, offset);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset) { return pwrite64(fd, data, size, offset); }
