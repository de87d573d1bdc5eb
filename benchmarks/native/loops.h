/* The timed loops, shared by both sides. The includer defines `handle`, RETAIN and RELEASE. */
#include <pthread.h>
#include <time.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Seconds for each pair, on an object that only its wrapper owns. */
static double time_retain_release(handle object, long count)
{
    double start = now();
    for (long i = 0; i < count; i++) {
        RETAIN(object);
        RELEASE(object);
    }
    return (now() - start) / (double)count;
}

typedef struct {
    handle *objects;
    size_t count;
    double seconds;
} batch;

static void *release_batch(void *arg)
{
    batch *work = (batch *)arg;
    double start = now();
    for (size_t i = 0; i < work->count; i++)
        RELEASE(work->objects[i]);
    work->seconds = now() - start;
    return NULL;
}

/* Seconds that a new pthread spends on each release, or -1. */
static double time_foreign_release(handle *objects, size_t count)
{
    batch work = {objects, count, 0};
    pthread_t thread;
    int failed;
    Py_BEGIN_ALLOW_THREADS
    failed = pthread_create(&thread, NULL, release_batch, &work) || pthread_join(thread, NULL);
    Py_END_ALLOW_THREADS
    return failed ? -1 : work.seconds / (double)count;
}
