/* For LD_PRELOAD: makes the folder $BAD_DISK slow, stuck or full, in every process of a job.
 * The first byte of the file $BAD_DISK_STATE says which. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SOUND, SLOW, STUCK, FULL };
static const volatile char *state;
static char folder[PATH_MAX];

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

__attribute__((constructor)) static void begin(void) {
    int fd = open(getenv("BAD_DISK_STATE"), O_RDONLY);
    snprintf(folder, sizeof folder, "%s", getenv("BAD_DISK"));
    state = mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
}

/* Waits as the disk would. Returns whether a call that needs room fails. */
static int suffers(const char *path) {
    char whole[PATH_MAX];
    if (!realpath(path, whole) || strncmp(whole, folder, strlen(folder))) return 0;
    if (*state == SLOW) usleep(100000);
    while (*state == STUCK) usleep(10000);
    errno = ENOSPC;
    return *state == FULL;
}

static int by_descriptor(int fd) {
    char path[32];
    return state && *state && snprintf(path, sizeof path, "/proc/self/fd/%d", fd) && suffers(path);
}

static int by_name(const char *name) {
    char path[PATH_MAX];
    return state && *state && snprintf(path, sizeof path, "%s", name) && suffers(dirname(path));
}

ssize_t write(int fd, const void *data, size_t size) {
    return by_descriptor(fd) ? -1 : REAL(write)(fd, data, size);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t at) {
    return by_descriptor(fd) ? -1 : REAL(pwrite64)(fd, data, size, at);
}

int fsync(int fd) { return by_descriptor(fd) ? -1 : REAL(fsync)(fd); }

int mkdir(const char *name, mode_t mode) {
    return by_name(name) && access(name, F_OK) ? (errno = ENOSPC, -1) : REAL(mkdir)(name, mode);
}

int rename(const char *from, const char *to) { return by_name(to), REAL(rename)(from, to); }

int stat64(const char *name, struct stat64 *found) { return by_name(name), REAL(stat64)(name, found); }

int open64(const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    if (by_name(name) && (flags & O_CREAT) && access(name, F_OK)) return errno = ENOSPC, -1;
    return REAL(open64)(name, flags, mode);
}
