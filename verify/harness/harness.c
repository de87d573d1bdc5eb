#define _GNU_SOURCE
#include "harness.h"

#include <pthread.h>
#include <sched.h>
#include <stdio.h>

void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: check failed: %s\n", file, line, condition);
    abort();
}

/* ---- Threads ---- */

static _Thread_local uint64_t random_state = 1;

size_t random_below(size_t limit)
{
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(random_state >> 33) % limit;
}

void dawdle(void)
{
    if (random_below(512) == 0)
        sched_yield();
}

/* The compiler calls this in every basic block of the core. Windows of a few instructions would
 * otherwise almost never be hit, least of all on a busy machine. */
void __sanitizer_cov_trace_pc(void) { dawdle(); }

typedef struct {
    void (*work)(size_t, size_t);
    size_t thread, iterations;
    _Atomic size_t *ready;
} job;

/* Threads 0 and 1 share a CPU on two cores, so that two attached threads can run at once. */
static void pin_to_cpu(size_t thread)
{
#ifdef __linux__
    cpu_set_t allowed, chosen;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    size_t cpus = (size_t)CPU_COUNT(&allowed);
    size_t skip = cpus < THREADS ? thread * cpus / THREADS : thread;
    CPU_ZERO(&chosen);
    for (int cpu = 0; !CPU_COUNT(&chosen); cpu++)
        if (CPU_ISSET(cpu, &allowed) && skip-- == 0)
            CPU_SET(cpu, &chosen);
    sched_setaffinity(0, sizeof chosen, &chosen);
#else
    (void)thread;
#endif
}

static void *run_job(void *arg)
{
    job *own = arg;
    pin_to_cpu(own->thread);
    attached = own->thread % 2 == 0;
    random_state = own->thread + 2;
    atomic_fetch_add(own->ready, 1);
    while (atomic_load(own->ready) < THREADS)
        sched_yield();
    own->work(own->thread, own->iterations);
    return NULL;
}

void race(void (*work)(size_t, size_t), size_t iterations)
{
    _Atomic size_t ready = 0;
    job jobs[THREADS];
    pthread_t threads[THREADS];
    pthread_attr_t attributes;
    CHECK(pthread_attr_init(&attributes) == 0);
    CHECK(pthread_attr_setstacksize(&attributes, STACK_BYTES) == 0);
    for (size_t i = 0; i < THREADS; i++) {
        jobs[i] = (job){work, i, iterations, &ready};
        CHECK(pthread_create(&threads[i], &attributes, run_job, &jobs[i]) == 0);
    }
    for (size_t i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    pthread_attr_destroy(&attributes);
}

/* ---- Nodes ---- */

static const pobj_type *node_type;

static void node_destroy(pobj_object *object)
{
    CHECK(as_node(object)->alive);
    as_node(object)->alive = false;
}

pobj_object *node_new(size_t value)
{
    pobj_object *object = pobj_new(node_type);
    CHECK(object);
    as_node(object)->value = value;
    as_node(object)->alive = true;
    return object;
}

size_t node_value(pobj_object *object)
{
    CHECK(object && as_node(object)->alive && POBJ_STRONG(pobj_word(object)) > 0);
    return as_node(object)->value;
}

int main(int argc, char **argv)
{
    char *end = NULL;
    long iterations = argc == 2 ? strtol(argv[1], &end, 10) : 0;
    if (iterations <= 0 || *end) {
        fprintf(stderr, "usage: %s ITERATIONS\n", argv[0]);
        return 2;
    }
    static const pobj_field_spec fields[] = {POBJ_FIELD(node, child), POBJ_WEAK_FIELD(node, parent),
                                             POBJ_FIELDS_END};
    node_type = pobj_type_declare(&(pobj_type_spec){
        .name = "verify.Node", .size = sizeof(node), .fields = fields, .destroy = node_destroy});
    CHECK(node_type && pobj_watch_forks() == 0);
    attached = true;

    stress((size_t)iterations);

    drain();
    CHECK(!pobj_deferred_pending());
    CHECK(pobj_live_count() == 0);
    CHECK(host_objects == 0);
    return 0;
}
