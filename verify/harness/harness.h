/* What the stress programs share: threads, a node type and a stand-in for the interpreter.
 *
 * A program defines stress(). The harness calls it, drains, and checks that nothing leaked. Its
 * own counters are relaxed, so that they hide no race from ThreadSanitizer. */
#ifndef VERIFY_HARNESS_H
#define VERIFY_HARNESS_H

#include "core/core.h"

enum { THREADS = 4, STACK_BYTES = 256 << 10 };

void stress(size_t iterations);

/* ---- harness.c ---- */

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(counter) atomic_fetch_add_explicit(&(counter), 1, memory_order_relaxed)

_Noreturn void fail(const char *file, int line, const char *condition);
/* Runs work on THREADS threads, spread over the CPUs and started together. 0 and 2 are attached. */
void race(void (*work)(size_t thread, size_t iterations), size_t iterations);
size_t random_below(size_t limit);
/* Now and then lets another thread run, to widen the window that the caller is in. */
void dawdle(void);

typedef struct {
    pobj_object head;
    pobj_field child, parent; /* parent is weak */
    size_t value;
    bool alive; /* plain, so that a use that races with destruction is reported */
} node;

static inline node *as_node(pobj_object *object) { return (node *)object; }

pobj_object *node_new(size_t value);
/* Checks that a node is whole, and gives its value. */
size_t node_value(pobj_object *object);

/* ---- host.c: mirrors c/python/wrapper.c and upgrade.c ---- */

typedef struct host_object host_object;

extern _Thread_local bool attached;
/* How often this thread had to attach, which is when a real one may wait. */
extern _Thread_local size_t waits;
extern _Atomic size_t host_objects, wakes;

/* A host object that is no wrapper, such as a __dict__. */
host_object *host_new(void);
/* A new reference to the object's one wrapper. Any thread may call these three. */
host_object *wrap(pobj_object *object);
void decref(host_object *object);
uint64_t drain(void);
/* Borrowed from the wrapper, which must be alive. */
pobj_object *native_of(host_object *wrapper);
size_t refcount(host_object *object);
/* Gives the wrapper a reference that it passes to pobj_disown. */
void set_baggage(host_object *wrapper, host_object *baggage);
/* A new node that, one time in two, has a wrapper which only the pin holds. */
pobj_object *node_maybe_wrapped(size_t value);
/* For pobj_registry_scan. */
bool seize(pobj_object *object);

#endif
