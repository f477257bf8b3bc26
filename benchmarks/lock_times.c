/* Preloaded by cores.py, this adds up the processor time that threads spend with the GIL, and in writing to files.

   CPython signals a condition once when a thread takes the GIL and once when it drops it, and has no other use for
   pthread_cond_signal on Linux. A write holds its file's lock from start to end on tmpfs, ext4 and XFS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>
#include <unistd.h>

_Atomic long gil_nanoseconds, gil_takes, write_nanoseconds;
static __thread long taken_at, own_gil_nanoseconds;

static long thread_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*usual)(pthread_cond_t *);
    if (!usual) usual = dlsym(RTLD_NEXT, "pthread_cond_signal");
    if (taken_at) {
        long held = thread_time() - taken_at;
        gil_nanoseconds += held, own_gil_nanoseconds += held, taken_at = 0;
        return usual(condition);
    }
    gil_takes++, taken_at = thread_time();
    return usual(condition);
}

/* The calling thread's time without the GIL. */
long free_nanoseconds(void) { return thread_time() - own_gil_nanoseconds; }

ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
    static ssize_t (*usual)(int, const void *, size_t, off64_t);
    if (!usual) usual = dlsym(RTLD_NEXT, "pwrite64");
    long started = thread_time();
    ssize_t written = usual(file, data, size, offset);
    write_nanoseconds += thread_time() - started;
    return written;
}
