/* Preloaded on Linux, this adds 2 ms to each sync, like a network disk. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int fd) { usleep(2000); return syscall(SYS_fsync, fd); }
int fdatasync(int fd) { usleep(2000); return syscall(SYS_fdatasync, fd); }
