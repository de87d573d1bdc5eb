/* What the probe can do: single calls of the C API, and rounds of work for looping threads.
 * Nothing here includes Python.h. */
#include "probe.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum { LEFT, RIGHT, BACK, ALIVE = 0x600dcafe };

typedef struct {
    pobj_object head;
    pobj_field fields[3];
    volatile int state;
    intptr_t destroyed_at, last_left;
} node;

static const pobj_type *node_type;
static _Atomic intptr_t buffers_freed, nodes_destroyed;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static int node_init(pobj_object *self)
{
    ((node *)self)->state = ALIVE;
    return 0;
}

static void node_destroy(pobj_object *self)
{
    if (((node *)self)->state != ALIVE)
        abort(); /* destroyed twice */
    ((node *)self)->state = 0;
    ((node *)self)->destroyed_at = ++nodes_destroyed;
    pobj_object *left = pobj_field_load(self, &((node *)self)->fields[LEFT]);
    ((node *)self)->last_left = (intptr_t)left;
    pobj_release(left);
}

/* Given a weak reference: how many nodes had been destroyed when this one was. */
static intptr_t destroyed_at(pobj_object *self) { return ((node *)self)->destroyed_at; }

/* Given a weak reference: what its destructor found in the left field. */
static intptr_t last_left(pobj_object *self) { return ((node *)self)->last_left; }

const pobj_type *declare_node(void)
{
    static const pobj_field_spec fields[] = {{"left", offsetof(node, fields[LEFT]), 0, 0},
                                             {"right", offsetof(node, fields[RIGHT]), 0, 0},
                                             {"back", offsetof(node, fields[BACK]), 1, 0},
                                             POBJ_FIELDS_END};
    return node_type = pobj_type_declare(&(pobj_type_spec){"probe.Node", sizeof(node), fields,
                                                           node_init, node_destroy, NULL});
}

typedef struct {
    node base;
    pobj_field owner, boxed;
} tenant;

const pobj_type *declare_tenant(void)
{
    const pobj_slot slots[] = {POBJ_BASE(node_type), POBJ_EDGE(tenant, owner, POBJ_OWNER_EDGE),
                               POBJ_EDGE(tenant, boxed, POBJ_BOXED), POBJ_SLOTS_END};
    return pobj_type_define("probe.Tenant", sizeof(tenant), slots, NULL);
}

static pobj_field *field(pobj_object *owner, intptr_t index)
{
    return &((node *)owner)->fields[index];
}

static pobj_object *load(pobj_object *owner, intptr_t index)
{
    return pobj_field_load(owner, field(owner, index));
}

static int is_dead(pobj_object *object)
{
    return pobj_type_of(object) != node_type || ((node *)object)->state != ALIVE;
}

static void free_buffer(void *data, void *context)
{
    (void)context;
    free(data);
    buffers_freed++;
}

static pobj_object *new_storage(size_t size)
{
    void *data = calloc(size, 1);
    pobj_object *storage = pobj_storage_new(data, size, free_buffer, NULL);
    if (!storage)
        free(data);
    return storage;
}

/* The storage that a view of the tensor holds, or NULL. */
static pobj_object *read_tensor(pobj_object *tensor)
{
    pobj_tensor_view view;
    pobj_tensor_read(tensor, &view);
    return view.storage;
}

/* A wrapperless chain of nodes, or of lists. */
static pobj_object *new_chain(intptr_t length, intptr_t of_lists)
{
    pobj_object *head = NULL;
    while (length--) {
        pobj_object *link = of_lists ? pobj_list_new() : pobj_new(node_type);
        if (of_lists)
            pobj_list_append(link, head);
        else
            pobj_field_store(link, field(link, LEFT), head);
        pobj_release(head);
        head = link;
    }
    return head;
}

/* The count word is the header's first member. Only this can bring it near a limit in time. */
static void add_to_word(pobj_object *object, intptr_t amount)
{
    atomic_fetch_add((_Atomic uint64_t *)object, (uint64_t)amount);
}

/* For the C library's atexit(), which runs once the interpreter is gone. */
static pobj_object *last_owned, *last_weak;

static void use_after_exit(void)
{
    pobj_release(last_owned);
    if (pobj_upgrade(last_weak))
        abort();
}

/* ---- Rounds of work. Unless it says otherwise, each returns the number of faults it saw. ---- */

/* Releases a list's first item under the mutex. Returns how many it released. */
static intptr_t consume(pobj_object *list)
{
    pthread_mutex_lock(&mutex);
    pobj_object *item = pobj_list_pop(list, 0);
    pobj_release(item);
    pthread_mutex_unlock(&mutex);
    if (!item)
        sched_yield();
    return item != NULL;
}

/* Moves nodes between an owner's fields, and puts a new one in. */
static intptr_t shuffle(pobj_object *owner)
{
    pobj_object *first = load(owner, LEFT), *fresh = pobj_new(node_type);
    pobj_object *second = pobj_field_exchange(owner, field(owner, RIGHT), first);
    pobj_field_compare_exchange(owner, field(owner, LEFT), first, fresh);
    intptr_t faults = (first && is_dead(first)) + (second && is_dead(second));
    pobj_release(first);
    pobj_release(second);
    pobj_release(fresh);
    return faults;
}

/* Takes over a node, or NULL, and walks from it holding one node at a time. Whoever makes these
 * nodes never empties `left`, so an empty one has been cleared. */
static intptr_t walk(pobj_object *at, intptr_t steps)
{
    intptr_t faults = 0;
    while (at && steps--) {
        pobj_object *next = is_dead(at) ? NULL : load(at, LEFT);
        faults += !next;
        pobj_release(at);
        at = next;
    }
    pobj_release(at);
    return faults;
}

/* Takes what the owner's `left` holds, walks from it, and puts it back if the field is free. In
 * between it rests, so that a whole collection can pass in which nothing touches what it holds. */
static intptr_t borrow_and_walk(pobj_object *owner, intptr_t steps, intptr_t microseconds)
{
    pobj_object *taken = pobj_field_exchange(owner, field(owner, LEFT), NULL);
    if (taken && microseconds)
        nanosleep(&(struct timespec){.tv_nsec = microseconds * 1000}, NULL);
    pobj_retain(taken);
    intptr_t faults = walk(taken, steps);
    pobj_field_compare_exchange(owner, field(owner, LEFT), NULL, taken);
    pobj_release(taken);
    return faults;
}

/* Sends a list's first node to its end, and on the way walks from that node's weak target. */
static intptr_t upgrade_next(pobj_object *list, intptr_t steps)
{
    pobj_object *holder = pobj_list_pop(list, 0);
    intptr_t faults = holder ? walk(load(holder, BACK), steps) : 0;
    pobj_list_append(list, holder);
    pobj_release(holder);
    return faults;
}

/* Gives up a node for the one that its `left` holds. */
static pobj_object *step(pobj_object *from)
{
    pobj_object *to = load(from, LEFT);
    pobj_release(from);
    return to;
}

/* ---- The table. a, b, c and d are the arguments as objects; m and n the first two as numbers. */

#define OPERATIONS(X)                                                                              \
    X(retain, (pobj_retain(a), 0))                                                                 \
    X(release, (pobj_release(a), 0))                                                               \
    X(weak_retain, (pobj_weak_retain(a), 0))                                                       \
    X(weak_release, (pobj_weak_release(a), 0))                                                     \
    X(upgrade, pobj_upgrade(a))                                                                    \
    X(strong, (uint32_t)pobj_word(a))                                                              \
    X(has_wrapper, pobj_word(a) >> 63)                                                             \
    X(add_to_word, (add_to_word(a, n), 0))                                                         \
    X(node_new, pobj_new(node_type))                                                               \
    X(declare_node, declare_node())                                                                \
    X(chain_new, new_chain(m, n))                                                                  \
    X(load, load(a, n))                                                                            \
    X(store, (pobj_field_store(a, field(a, n), c), 0))                                             \
    X(exchange, pobj_field_exchange(a, field(a, n), c))                                            \
    X(compare_exchange, pobj_field_compare_exchange(a, field(a, n), c, d))                         \
    X(list_new, pobj_list_new())                                                                   \
    X(list_append, pobj_list_append(a, b))                                                         \
    X(list_get, pobj_list_get(a, n))                                                               \
    X(list_set, pobj_list_set(a, n, c))                                                            \
    X(list_pop, pobj_list_pop(a, n))                                                               \
    X(list_clear, pobj_list_clear(a))                                                              \
    X(set_new, pobj_set_new())                                                                     \
    X(set_add, pobj_set_add(a, b))                                                                 \
    X(set_discard, pobj_set_discard(a, b))                                                         \
    X(set_contains, pobj_set_contains(a, b))                                                       \
    X(set_size, pobj_set_size(a))                                                                  \
    X(set_clear, pobj_set_clear(a))                                                                \
    X(storage_new, new_storage((size_t)m))                                                         \
    X(tensor_new, pobj_tensor_new(a, POBJ_UINT8, 1, &(int64_t){n}, NULL, 0))                       \
    X(tensor_read, read_tensor(a))                                                                 \
    X(buffers_freed, buffers_freed)                                                                \
    X(lock_and_unlock, (pthread_mutex_lock(&mutex), pthread_mutex_unlock(&mutex)))                 \
    X(retain_and_release, (pobj_retain(a), pobj_release(a), 0))                                    \
    X(use_after_exit, (last_owned = a, last_weak = b, atexit(use_after_exit)))                     \
    X(step, step(a))                                                                               \
    X(destroyed_at, destroyed_at(a))                                                               \
    X(last_left, last_left(a))                                                                     \
    X(consume, consume(a))                                                                         \
    X(shuffle, shuffle(a))                                                                         \
    X(load_and_walk, walk(load(a, n), x[2].number))                                                \
    X(upgrade_next, upgrade_next(a, n))                                                            \
    X(borrow_and_walk, borrow_and_walk(a, n, x[2].number))

#define DEFINE(name, expression)                                                                   \
    static intptr_t run_##name(const argument *x)                                                  \
    {                                                                                              \
        pobj_object *a = x[0].object, *b = x[1].object, *c = x[2].object, *d = x[3].object;        \
        intptr_t m = x[0].number, n = x[1].number;                                                 \
        (void)a, (void)b, (void)c, (void)d, (void)m, (void)n;                                      \
        return (intptr_t)(expression);                                                             \
    }
OPERATIONS(DEFINE)

#define ENTRY(name, expression) {#name, run_##name},
const operation operations[] = {OPERATIONS(ENTRY){NULL, NULL}};
